"""From whatever a user names to a model."""

from benday.base.progress import activity
from benday.formats.model_folder import find_checkpoint
from benday.formats.onnx.reading import Source, read_graph
from benday.models.mistaken_sources import refuse_mistaken_source
from benday.models.model import Model
from benday.models.onnx.linear_models import spell_out_linear_models
from benday.models.onnx.lost_information import lost_information
from benday.models.onnx.model import OnnxModel
from benday.models.onnx.repair import repair_exports
from benday.models.onnx.roles import decide_roles, lift_constant_weights, read_roles
from benday.models.pretrained.peft_reading import read_adapter
from benday.models.pretrained.reading import can_build, read_pretrained


def load(source: Source, *, repair: bool = True) -> Model:
    """Load an ONNX model, a GGUF file, a pretrained model or an adapter.

    `source` is a file, a folder, `hf://OWNER/REPO[@REVISION][/PATH]`, bytes or an `onnx.ModelProto`. `repair` undoes
    what exporters do to tied and equal weights.
    """
    refuse_mistaken_source(source)
    with activity("Loading the model"):
        return _read_model(source, repair)


def _read_model(source: Source, repair: bool) -> Model:
    if folder := find_checkpoint(source, can_build):
        return read_adapter(folder) if folder.is_adapter else read_pretrained(folder)
    onnx_graph = read_graph(source)
    if not read_roles(onnx_graph):
        spell_out_linear_models(onnx_graph)
        onnx_graph.lifted = frozenset(lift_constant_weights(onnx_graph))
        if repair:
            repair_exports(onnx_graph)
        else:
            onnx_graph.roles = decide_roles(onnx_graph)
    onnx_graph.load_warnings += dict.fromkeys(lost_information(onnx_graph))
    return OnnxModel(onnx_graph)
