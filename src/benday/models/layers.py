"""A model's linear layers, and which of them LoRA adapts."""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from benday.base.errors import InputError, suggest
from benday.formats.onnx.document import Document
from benday.formats.onnx.nodes import FileNode
from benday.ir.types import DType, is_float
from benday.models.constants import is_plain_product
from benday.models.roles import module_name, readers

PASSING_WEIGHTS = ("Identity", "Transpose", "DequantizeLinear", "Cast")
#: A last layer with so many outputs scores a vocabulary. An adapter there would force its logits to exist whole.
VOCABULARY = 16_000


@dataclass
class Layer:
    """A node that multiplies its first input by an initializer."""

    node: FileNode
    weight: str
    is_transposed: bool  # it is stored as [outputs, inputs]
    shape: tuple[int, ...]  # inputs, outputs
    dtype: DType
    is_stored_plainly: bool


def linear_layers(document: Document, base: Collection[str]) -> Iterator[Layer]:
    nodes, arrays = document.all_nodes, document.arrays
    producers = document.all_producers
    for node in nodes:
        if node.op_type == "MatMulNBits" and node.inputs[1] in arrays and node.inputs[2] in arrays:
            shape = (node.attribute("K", 0), node.attribute("N", 0))
            yield Layer(node, node.inputs[1], False, shape, arrays[node.inputs[2]].dtype, is_stored_plainly=False)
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
                yield Layer(node, name, is_transposed, shape, dtype or document.type_of(name).dtype, is_plain)


def module_names(document: Document, layer: Layer) -> list[str]:
    """The most readable first."""
    names = (*document.roles[layer.weight].aliases, layer.weight, module_name(layer.node, 1))
    return sorted(filter(None, names), key=lambda name: not name.endswith(".weight"))


def chosen_layers(document: Document, layers: list[Layer], targets: Iterable[str] | str) -> list[Layer]:
    chosen: set[str] = set()
    for target in targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]:
        globs = [f"{before}{target}{after}" for before in ("", "*.") for after in ("", ".*")]
        matches = {
            layer.weight
            for layer in layers
            for name in module_names(document, layer)
            if name == target or any(fnmatch.fnmatchcase(name, glob) for glob in globs)
        }
        if not matches:
            known = (module_names(document, layer)[0].removesuffix(".weight") for layer in layers)
            raise InputError(f"{target!r} in targets matches no MatMul or Gemm weight. {suggest(str(target), known)}")
        chosen |= matches
    return [layer for layer in layers if layer.weight in chosen]


def _matrix_position(node: FileNode) -> int:
    return 0 if node.op_type == "Gather" else 1


def is_read_elsewhere(document: Document) -> Callable[[str, Collection[str]], bool]:
    """Whether a weight's values reach anything but the products and lookups with those outputs, as their matrix."""
    uses, outputs = readers(document), document.all_output_names

    def is_read(name: str, layers: Collection[str]) -> bool:
        return name in outputs or any(
            is_read(node.outputs[0], layers)
            if node.op_type in PASSING_WEIGHTS
            else node.op_type != "Shape" and not (position == _matrix_position(node) and node.outputs[0] in layers)
            for node, position in uses.get(name, ())
        )

    return is_read


def usual_layers(document: Document, layers: list[Layer]) -> list[Layer]:
    """All but those whose weight has another use, and a head that scores the vocabulary."""
    is_shared, products = is_read_elsewhere(document), {layer.node.outputs[0] for layer in layers}
    producers = document.all_producers
    inner, pending = set[str](), [layer.node.inputs[0] for layer in layers]
    while pending:
        if (name := pending.pop()) not in inner:
            inner.add(name)
            pending += producers[name].inputs if name in producers else ()
    source = document.pretrained
    head = source.head if source and not source.label_layer else ()
    return [
        layer
        for layer in layers
        if not is_shared(layer.weight, products) and layer.weight not in head
        if layer.shape[1] < VOCABULARY or layer.node.outputs[0] in inner
    ]
