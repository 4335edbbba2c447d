"""What an ONNX graph's nodes show about the model, which a tree of modules would simply know."""

from collections.abc import Collection, Sequence

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.training_marks import KEY as TRAINING_MARK
from benday.ir.types import FLOAT16
from benday.models.onnx.labels import PASSING, origin_of
from benday.models.onnx.layers import Layer, linear_layers
from benday.models.onnx.lora import adapted_names, adapter_names

CHOOSING = ("ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
CARRYING = (*PASSING, "Unsqueeze", "Gather", "ArrayFeatureExtractor", "Where", "Add", "Sub")


def computes_in_float16(onnx_graph: OnnxGraph, tensors: Collection[str]) -> bool:
    casts = (node for node in onnx_graph.nodes if node.op_type == "Cast" and node.outputs[0] in tensors)
    has_such_weights = any(onnx_graph.type_of(name).dtype == FLOAT16 for name in onnx_graph.arrays if name in tensors)
    return has_such_weights or any(node.type_attribute("to") == FLOAT16 for node in casts)


def has_attention(onnx_graph: OnnxGraph) -> bool:
    """Return whether the graph has an attention op, or a softmax that a matrix product follows.

    A classifier's closing softmax has no such product.
    """
    after_softmax: set[str] = set()
    for node in onnx_graph.all_nodes:
        follows_softmax = not after_softmax.isdisjoint(node.inputs)
        if node.op_type.endswith("Attention") or (follows_softmax and node.op_type in ("MatMul", "Einsum")):
            return True
        if follows_softmax or node.op_type == "Softmax":
            after_softmax.update(node.outputs)
    return False


def batch_norms(onnx_graph: OnnxGraph) -> list[bool]:
    return [
        bool(node.attribute("training_mode") or len(node.outputs) > 1 or TRAINING_MARK in node.metadata)
        for node in onnx_graph.all_nodes
        if node.op_type == "BatchNormalization"
    ]


def closing_bias(onnx_graph: OnnxGraph, output: str, width: int) -> str | None:
    producers = onnx_graph.producers
    node = producers.get(origin_of(output, producers))
    is_gemm = node and node.op_type == "Gemm" and node.attribute("beta", 1) == 1
    terms: Sequence[str] = ()
    if node and is_gemm:
        terms = node.inputs[2:]
    elif node and node.op_type == "Add":
        terms = node.inputs
    for name in set(terms).intersection(onnx_graph.parameter_names):
        if onnx_graph.arrays[name].size == width and sum(name in reader.inputs for reader in onnx_graph.all_nodes) == 1:
            return str(name)
    return None


def output_head(onnx_graph: OnnxGraph, logits: str) -> Layer | None:
    behind_logits = onnx_graph.sources_of([logits])
    weights = onnx_graph.roles.keys() - adapter_names(onnx_graph)
    layers = [layer for layer in linear_layers(onnx_graph, weights) if layer.node.outputs[0] in behind_logits]
    if not layers or layers[-1].weight in adapted_names(onnx_graph):
        return None
    head = layers[-1]
    is_plain = head.node.attribute("alpha", 1) == 1 and not head.node.attribute("transA")
    return head if is_plain else None


def embedding_table(onnx_graph: OnnxGraph, ids: str) -> str | None:
    derived = {ids}
    for node in onnx_graph.all_nodes:
        if node.op_type in PASSING and node.inputs[0] in derived:
            derived.update(node.outputs)
        elif node.op_type == "Gather" and node.inputs[1] in derived and node.inputs[0] in onnx_graph.arrays:
            return str(node.inputs[0])
    return None


def scores_behind(onnx_graph: OnnxGraph, name: str) -> str | None:
    producers = onnx_graph.producers
    while (node := producers.get(name)) and node.op_type not in CHOOSING:
        varying = [x for x in node.inputs if x in producers and producers[x].op_type != "Constant"]
        if node.op_type not in CARRYING or not varying:
            return None
        name = varying[0]
    return node.inputs[0] if node else None
