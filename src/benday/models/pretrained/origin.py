"""The pretrained model behind a model that generates, even if that has since been written as an ONNX file."""

from benday.formats.pretrained import Pretrained
from benday.models.generation_record import is_as_written, read_origin
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.onnx.model import OnnxModel
from benday.models.pretrained.building import with_head


def origin_of(model: Model) -> Pretrained | None:
    """Return its config and generation settings, if it is a pretrained model or an ONNX file of one that generates."""
    return model.pretrained or read_origin(model)


def as_pretrained(model: Model) -> ModuleModel | None:
    """Return the model as its architecture's modules, unless it has none or its graph has been edited."""
    if isinstance(model, ModuleModel):
        return model if model.pretrained else None
    origin = read_origin(model)
    if origin and isinstance(model, OnnxModel) and is_as_written(model.onnx_graph):
        return with_head(model, origin, seed=None, keeps_labels=True)
    return None
