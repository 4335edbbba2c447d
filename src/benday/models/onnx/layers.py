"""A model's linear layers, and which of them LoRA adapts."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import FileNode
from benday.ir.types import is_float
from benday.models.adapters import VOCABULARY, LinearLayer, is_stack
from benday.models.onnx.constants import is_plain_product
from benday.models.onnx.roles import module_name, readers

PASSING_WEIGHTS = ("Identity", "Transpose", "DequantizeLinear", "Cast")
PICKING = ("Gather", "Slice", "Split", "Squeeze", "Reshape")


@dataclass
class Layer(LinearLayer):
    """A node that multiplies its first input by an initializer."""

    node: FileNode


def linear_layers(onnx_graph: OnnxGraph, base: Collection[str]) -> Iterator[Layer]:
    nodes, arrays = onnx_graph.all_nodes, onnx_graph.arrays
    producers = onnx_graph.all_producers
    for node in nodes:
        if node.op_type == "MatMulNBits" and node.inputs[1] in arrays and node.inputs[2] in arrays:
            shape = (node.attribute("K", 0), node.attribute("N", 0))
            yield Layer(node.inputs[1], False, shape, arrays[node.inputs[2]].dtype, is_stored_plainly=False, node=node)
        if not is_plain_product(node):
            continue
        name, is_transposed, dtype = node.inputs[1], bool(node.attribute("transB", 0)), None
        while (step := producers.get(name)) and step.op_type in PASSING_WEIGHTS:
            is_transposed ^= step.op_type == "Transpose" and step.attribute("perm") != [0, 1]
            if named := step.type_attribute("to") or step.type_attribute("output_dtype"):
                dtype = dtype or named
            elif step.op_type == "DequantizeLinear":
                dtype = dtype or (arrays[step.inputs[1]].dtype if step.inputs[1] in arrays else np.dtype(np.float32))
            name = step.inputs[0]
        if name in arrays and arrays[name].ndim == 2 and is_float(dtype or arrays[name].dtype):
            shape, is_plain = arrays[name].shape[:: -1 if is_transposed else 1], is_float(arrays[name].dtype)
            if not is_plain or name in base:
                yield Layer(name, is_transposed, shape, dtype or onnx_graph.type_of(name).dtype, is_plain, node)


def stacked_weights(onnx_graph: OnnxGraph) -> list[str]:
    """Return the parameters with three or more axes that a matrix product reads, whole or a matrix at a time."""
    uses = readers(onnx_graph)

    def reaches_product(name: str) -> bool:
        return any(
            node.op_type in ("MatMul", "Gemm", "Einsum")
            or (
                node.op_type in (*PASSING_WEIGHTS, *PICKING)
                and position == 0
                and any(map(reaches_product, node.outputs))
            )
            for node, position in uses.get(name, ())
        )

    return [
        name for name in onnx_graph.parameter_names if is_stack(onnx_graph.arrays[name].shape) and reaches_product(name)
    ]


def module_names(onnx_graph: OnnxGraph, layer: Layer) -> list[str]:
    """Return the names that the layer's weight is known by, with the most readable first."""
    names = (*onnx_graph.roles[layer.weight].aliases, layer.weight, module_name(layer.node, 1))
    return sorted(filter(None, names), key=lambda name: not name.endswith(".weight"))


def _matrix_position(node: FileNode) -> int:
    return 0 if node.op_type == "Gather" else 1


def is_read_elsewhere(onnx_graph: OnnxGraph) -> Callable[[str, Collection[str]], bool]:
    """Return a function that tells whether a weight has a use beyond some layers.

    It takes the weight's name, and the outputs of the products and lookups that may read the weight as their matrix.
    """
    uses, outputs = readers(onnx_graph), onnx_graph.all_output_names

    def is_read(name: str, layers: Collection[str]) -> bool:
        return name in outputs or any(
            is_read(node.outputs[0], layers)
            if node.op_type in PASSING_WEIGHTS
            else node.op_type != "Shape" and not (position == _matrix_position(node) and node.outputs[0] in layers)
            for node, position in uses.get(name, ())
        )

    return is_read


def _tensors_behind(onnx_graph: OnnxGraph, layers: list[Layer]) -> set[str]:
    """Return all tensors that the layers' inputs depend on."""
    producers = onnx_graph.all_producers
    found, pending = set[str](), [layer.node.inputs[0] for layer in layers]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += producers[name].inputs if name in producers else ()
    return found


def hidden_layers(onnx_graph: OnnxGraph) -> list[Layer]:
    """Return the layers whose output reaches another one, and whose weight has no other use."""
    layers = list(linear_layers(onnx_graph, onnx_graph.roles))
    inner = _tensors_behind(onnx_graph, layers)
    return [layer for layer in usual_layers(onnx_graph, layers) if layer.node.outputs[0] in inner]


def usual_layers(onnx_graph: OnnxGraph, layers: list[Layer]) -> list[Layer]:
    """Return the layers that LoRA adapts by default.

    That is all but those whose weight has another use, and a head that scores the vocabulary.
    """
    is_shared, products = is_read_elsewhere(onnx_graph), {layer.node.outputs[0] for layer in layers}
    inner = _tensors_behind(onnx_graph, layers)
    return [
        layer
        for layer in layers
        if not is_shared(layer.weight, products)
        if layer.shape[1] < VOCABULARY or layer.node.outputs[0] in inner
    ]
