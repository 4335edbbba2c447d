"""Which `Head` a model has."""

from collections.abc import Mapping

from benday.ir.types import Array
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.onnx.model import OnnxModel
from benday.tasks.heads.head import Head, main_output
from benday.tasks.heads.onnx import OnnxHead
from benday.tasks.heads.pretrained import PretrainedHead
from benday.tasks.heads.traced import TracedHead, as_graph


def head_of(model: Model, sample: Mapping[str, Array], seed: int = 0) -> Head:
    if isinstance(model, OnnxModel):
        return OnnxHead(model, sample, seed)
    assert isinstance(model, ModuleModel)
    if model.pretrained:
        return PretrainedHead(model, sample, seed)
    if model.ends_in_activation(main_output(model)):  # the loss needs the logits, which only its graph has a name for
        return OnnxHead(as_graph(model), sample, seed)
    return TracedHead(model, sample, seed)
