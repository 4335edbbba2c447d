"""What a file no longer says about training. It cannot be repaired, so the user is told."""

import re
from collections.abc import Iterator

from benday.base.options import option
from benday.formats.onnx.graph import OnnxGraph
from benday.models.onnx.roles import FX_NODE, GENERATED, KIND, UNREACHED

PADDED_EMBEDDING = re.compile(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)")
USUAL_PARAMETER = re.compile(r"(.*[._])?(weight|bias)(_\w+|\.original\d)?")


def lost_information(onnx_graph: OnnxGraph) -> Iterator[str]:
    yield from _frozen_angles(onnx_graph)
    if onnx_graph.producer != "pytorch":
        return
    nodes = onnx_graph.nodes
    folded_norms = [
        node
        for node in nodes
        if node.op_type == "Conv" and len(node.inputs) > 2
        if node.inputs[2].startswith("onnx::Conv") or node.inputs[2].endswith("weight_bias")
    ]
    if folded_norms:
        yield (
            f"BatchNorm seems to have been folded into {len(folded_norms)} convolutions, which train as they are. To "
            "keep it, export with optimize=False (dynamo) or training=TrainingMode.TRAINING and "
            "do_constant_folding=False (TorchScript)."
        )
    from_dynamo = any(KIND in entries for entries in onnx_graph.initializer_metadata.values())
    yield from _of_dynamo(onnx_graph) if from_dynamo else _of_torchscript(onnx_graph)


def _frozen_angles(onnx_graph: OnnxGraph) -> Iterator[str]:
    """Warn of frozen matrices that reach an output only as angles.

    A rotary table is a constant, but a network with sine activations has weights in the same place.
    """
    nodes = [node for node in onnx_graph.nodes if node.op_type in ("MatMul", "Gemm", "Conv")]
    roles = {name: onnx_graph.roles[name] for node in nodes for name in node.inputs[1:2] if name in onnx_graph.roles}
    if names := [name for name, role in roles.items() if role.reason == UNREACHED]:
        yield (
            f"{', '.join(names[:5])} will not train, since each reaches an output only as an angle or the like, or not "
            "at all. Name any that are weights in trainable."
        )


def _of_dynamo(onnx_graph: OnnxGraph) -> Iterator[str]:
    shapes = [signature.shape or () for signature in onnx_graph.inputs.values()]
    if shapes and all(isinstance(extent, int) for shape in shapes for extent in shape):
        yield (
            "The shapes are static, so the exporter may have folded parameters into one copy per batch row. Export "
            "with dynamic_shapes and optimize=False."
        )
    nodes = onnx_graph.nodes
    if any(node.op_type == "BatchNormalization" and len(node.outputs) == 1 for node in nodes):
        yield (
            "This exporter writes BatchNorm in inference mode even after model.train(), so its statistics stay fixed. "
            f"To train as PyTorch does, give {option('batch_norm', 'train')}."
        )
    for node in nodes:
        if node.op_type == "Gather" and (found := PADDED_EMBEDDING.search(node.metadata.get(FX_NODE, ""))):
            yield (
                f"ONNX has no padding_idx, so row {found[1]} of {node.inputs[0]} trains if the loss depends on "
                "padding. An attention mask and ignored labels prevent that."
            )


def _of_torchscript(onnx_graph: OnnxGraph) -> Iterator[str]:
    names = onnx_graph.parameter_names
    odd = [n for n in names if not GENERATED.fullmatch(n) and (n.endswith("_bias") or not USUAL_PARAMETER.fullmatch(n))]
    if odd:
        yield (
            f"This exporter does not tell buffers from parameters, so {', '.join(odd[:5])}"
            f"{f' and {len(odd) - 5} more' if len(odd) > 5 else ''} will train. Name any that are buffers in frozen."
        )
