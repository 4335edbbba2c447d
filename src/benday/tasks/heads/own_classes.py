"""Makes a model that names its own classes, as skl2onnx's do, ready to be tuned."""

from collections.abc import Mapping

import numpy as np

from benday.base.names import fresh_name
from benday.formats.onnx.editing import insert_nodes, set_outputs
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import FileNode, NewNode
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, Array, DType, is_float
from benday.models.onnx.labels import Classifier

SMALLEST_PROBABILITY = 1e-30


def ready_own_classifier(onnx_graph: OnnxGraph, classifier: Classifier, labels: list[str]) -> list[str]:
    """Edit the ONNX graph for the classes of the data, and return notes on that."""
    dtype = next((array.dtype for array in onnx_graph.arrays.values() if is_float(array.dtype)), FLOAT32)
    _end_in_softmax(onnx_graph, classifier.scores, dtype)
    if labels == classifier.labels:
        return []
    # The file would go on naming the old classes.
    set_outputs(onnx_graph, {classifier.scores: Signature(dtype, (None, len(classifier.labels)))})
    onnx_graph.prune()
    return [
        f"The model's own classes ({', '.join(classifier.labels):.80}) are not the data's, so its label output is gone."
    ]


def _end_in_softmax(onnx_graph: OnnxGraph, scores: str, dtype: DType) -> None:
    """Make the graph's probabilities come from a Softmax, since losses take logits.

    Probabilities that are made in another way keep their values.
    """
    producers = onnx_graph.producers
    while (node := producers.get(scores)) and node.op_type in ("Identity", "Cast"):
        scores = node.inputs[0]
    if node is None or not _gives_probabilities(onnx_graph, node, producers):
        return
    taken, nodes = onnx_graph.all_tensor_names, []

    def add(op_type: str, *inputs: str, value: Array | None = None) -> str:
        nodes.append(NewNode(op_type, inputs, fresh_name(f"{scores}/{op_type}", taken), value))
        return nodes[-1].output

    source = producers.get(node.inputs[-1])
    if node.op_type == "Normalizer" and source and source.op_type == "Softmax":
        logits = source.inputs[0]
    elif node.op_type == "Concat" and source and source.op_type == "Sigmoid":
        logits = add("Mul", source.inputs[0], add("Constant", value=np.arange(2, dtype=dtype)))
    elif dtype == FLOAT32 and (exponent := _exponent_behind(node, producers)):
        logits = add("Neg", add("Softplus", exponent))
    else:
        logits = ""
    node.set_output(0, former := fresh_name(f"{scores}/former", taken))
    logits = logits or add("Log", add("Add", former, add("Constant", value=np.array(SMALLEST_PROBABILITY, dtype))))
    insert_nodes(onnx_graph, {former: [*nodes, NewNode("Softmax", [logits], scores)]})
    onnx_graph.prune()


def _exponent_behind(node: FileNode, producers: Mapping[str, FileNode]) -> str | None:
    """Return the tensor u if the node normalizes 1 / (1 + exp(u)), whose gradient overflows as it is written."""
    name = node.inputs[0]
    for op_type in ("Add", "Reciprocal", "Add", "Exp"):
        if (step := producers.get(name)) is None or step.op_type != op_type:
            return None
        name = step.inputs[0]
    return name


def _gives_probabilities(onnx_graph: OnnxGraph, node: FileNode, producers: Mapping[str, FileNode]) -> bool:
    """Return whether the node divides a row by its sum, or puts one probability after its complement."""
    if node.op_type == "Normalizer":
        source = producers.get(node.inputs[0])
        return node.attribute("norm") == "L1" and source is not None and source.op_type in ("Softmax", "Sigmoid")
    if node.op_type == "Concat":
        first = producers.get(node.inputs[0])
        if first is None or first.op_type != "Sub" or first.inputs[1:] != node.inputs[1:]:
            return False
        return bool(np.all(onnx_graph.arrays.get(first.inputs[0], 0) == 1))
    divisor = producers.get(node.inputs[1]) if node.op_type == "Div" else None
    divisor = producers.get(divisor.inputs[0]) if divisor and divisor.op_type == "Add" else divisor
    return divisor is not None and divisor.op_type == "ReduceSum"
