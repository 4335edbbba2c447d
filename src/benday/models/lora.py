"""Low-rank adapters: adding them to a model's linear layers, and merging them back."""

import fnmatch
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np

from benday.base.arguments import positive_number, whole_number
from benday.base.errors import InputError, ModelError, suggest
from benday.base.names import fresh_name
from benday.formats.onnx.document import Document, Role
from benday.formats.onnx.editing import insert_nodes
from benday.formats.onnx.nodes import FileNode, NewNode
from benday.formats.onnx.records import read_record, remove_record, trusting, write_record
from benday.ir.types import Array, DType, is_float, widened
from benday.models.roles import module_name, readers

KEY, VERSION = "benday.lora", 1
#: A layer with so many outputs scores a vocabulary. An adapter there would force its logits to exist whole.
VOCABULARY = 16_000
MOST_RANK = 4096
PASSING_WEIGHTS = ("Identity", "Transpose", "DequantizeLinear", "Cast")


@dataclass
class Adapter:
    """It adds `scale * x @ down @ up` to some layers."""

    weight: str | None  # that of the layers, unless it is quantized
    down: str
    up: str
    scale: float
    transposed: bool  # the weight is stored as [outputs, inputs]
    sums: list[str]  # the outputs of the Add nodes that join it to each layer


@dataclass
class Layer:
    """A node that multiplies its first input by an initializer."""

    node: FileNode
    weight: str
    is_transposed: bool  # it is stored as [outputs, inputs]
    shape: tuple[int, ...]  # inputs, outputs
    dtype: DType
    is_stored_plainly: bool


def _layers(document: Document, base: Collection[str]) -> Iterator[Layer]:
    nodes, arrays = document.all_nodes, document.arrays
    producers = {name: node for node in nodes for name in node.outputs}
    for node in nodes:
        if node.op_type == "MatMulNBits" and node.inputs[1] in arrays and node.inputs[2] in arrays:
            shape = (node.attribute("K", 0), node.attribute("N", 0))
            yield Layer(node, node.inputs[1], False, shape, arrays[node.inputs[2]].dtype, is_stored_plainly=False)
        if node.op_type not in ("MatMul", "Gemm") or node.domain:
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
                yield Layer(node, name, is_transposed, shape, dtype or arrays[name].dtype, is_plain)


def _module_names(document: Document, layer: Layer) -> list[str]:
    """The most readable first."""
    names = (*document.roles[layer.weight].aliases, layer.weight, module_name(layer.node, 1))
    return sorted(filter(None, names), key=lambda name: not name.endswith(".weight"))


def _chosen(document: Document, layers: list[Layer], targets: Iterable[str] | str) -> list[Layer]:
    chosen: set[str] = set()
    for target in targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]:
        globs = [f"{before}{target}{after}" for before in ("", "*.") for after in ("", ".*")]
        matches = {
            layer.weight
            for layer in layers
            for name in _module_names(document, layer)
            if name == target or any(fnmatch.fnmatchcase(name, glob) for glob in globs)
        }
        if not matches:
            known = (_module_names(document, layer)[0].removesuffix(".weight") for layer in layers)
            raise InputError(f"{target!r} in targets matches no MatMul or Gemm weight. {suggest(str(target), known)}")
        chosen |= matches
    return [layer for layer in layers if layer.weight in chosen]


def _is_read_elsewhere(document: Document) -> Callable[[str, Collection[str]], bool]:
    """Whether a weight's values reach anything but the second input of the nodes with those outputs."""
    uses, outputs = readers(document), document.all_output_names

    def is_read(name: str, layers: Collection[str]) -> bool:
        return name in outputs or any(
            is_read(node.outputs[0], layers)
            if node.op_type in PASSING_WEIGHTS
            else node.op_type != "Shape" and not (position == 1 and node.outputs[0] in layers)
            for node, position in uses.get(name, ())
        )

    return is_read


def _recorded(document: Document) -> tuple[list[str], list[Adapter]]:
    """The parameters from before any adapter was added, and the adapters."""
    record = read_record(document, KEY, VERSION, {"base": document.parameter_names, "adapters": []})
    with trusting(KEY):
        adapters = [Adapter(**each) for each in record["adapters"]]
        for each in adapters:
            each.scale, each.sums = float(each.scale), list(map(str, each.sums))
            if each.weight and not {each.weight, each.down, each.up} <= set(document.roles):
                each.weight = None
        return list(map(str, record["base"])), adapters


def _record(document: Document, base: list[str], adapters: list[Adapter]) -> None:
    write_record(document, KEY, VERSION, {"base": base, "adapters": list(map(asdict, adapters))})


def base_names(document: Document) -> list[str]:
    """The weights that adapters have frozen."""
    base = (name for name in _recorded(document)[0] if name in document.roles and not document.roles[name].trains)
    return [name for name in base if is_float(document.arrays[name].dtype)]


def add_adapters(
    source: Document, rank: int, alpha: float, targets: Iterable[str] | str | None, spared: Collection[str] = ()
) -> Document:
    """A copy whose parameters are the adapters and `spared`."""
    document, rank = source.copy(), whole_number("rank", rank, 1, MOST_RANK)
    scale = positive_number("alpha", alpha) / rank
    base, adapters = _recorded(document)
    left_alone = {*spared, *(name for each in adapters for name in (each.down, each.up))}
    every = [each for each in _layers(document, {*base, *document.parameter_names}) if each.weight not in left_alone]
    is_shared, products = _is_read_elsewhere(document), {layer.node.outputs[0] for layer in every}
    plain = [layer for layer in every if not is_shared(layer.weight, products) and layer.shape[1] < VOCABULARY]
    layers = plain if targets is None else _chosen(document, every, targets)
    if not layers:
        remedy = "Name targets, or train" if every else "LoRA leaves convolutions and recurrent layers alone. Train"
        raise ModelError(f"The model has no MatMul or Gemm weight to adapt. {remedy} without it, as with --trainable.")
    for name in set(document.parameter_names) - set(spared):
        document.roles[name] = replace(document.roles[name], trains=False, reason="the base of LoRA")
    taken, random = document.all_tensor_names, np.random.default_rng(0)
    groups: dict[tuple[str, bool], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.weight, layer.is_transposed), []).append(layer)
    branches: dict[str, list[NewNode]] = {}
    for (weight, is_transposed), group in groups.items():
        (inputs, outputs), dtype = group[0].shape, group[0].dtype
        stem = _module_names(document, group[0])[0].removesuffix(".weight")
        down, up = (fresh_name(f"{stem}.lora_{side}", taken) for side in "AB")
        first_values = random.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs), np.zeros((rank, outputs))
        for name, values in zip((down, up), first_values, strict=True):
            document.add_initializer(name, values.astype(dtype), Role(True, "a LoRA adapter"))
        made = [_branch(layer, down, up, scale, taken) for layer in group]
        branches |= {nodes[-1].inputs[0]: nodes for nodes in made}
        sums = [nodes[-1].output for nodes in made]
        adapters.append(Adapter(weight if group[0].is_stored_plainly else None, down, up, scale, is_transposed, sums))
    insert_nodes(document, branches)
    _record(document, base, adapters)
    return document


def _branch(layer: Layer, down: str, up: str, scale: float, taken: set[str]) -> list[NewNode]:
    """The nodes that follow the layer's. They take over the name of its output."""
    node, nodes = layer.node, []

    def add(op_type: str, *inputs: str, value: Array | None = None) -> str:
        nodes.append(NewNode(op_type, inputs, fresh_name(f"{down}/{op_type}", taken), value))
        return nodes[-1].output

    x = add("Transpose", node.inputs[0]) if node.attribute("transA") else node.inputs[0]
    factor = np.array(scale * node.attribute("alpha", 1), layer.dtype)
    change = add("MatMul", add("Mul", add("MatMul", x, down), add("Constant", value=factor)), up)
    result, base = node.outputs[0], fresh_name(f"{down}/base", taken)
    node.set_output(0, base)
    return [*nodes, NewNode("Add", [base, change], result)]


def merge_adapters(document: Document, array_of: Callable[[str], Array]) -> Callable[[str], Array]:
    """Takes out the adapters that can be merged, and returns `array_of` for what is left. It merges when asked."""
    (base, adapters), merging = _recorded(document), list[Adapter]()
    producers = {name: node for node in document.all_nodes for name in node.outputs}
    is_shared = _is_read_elsewhere(document)
    for adapter in adapters:
        sums = [producers[name] for name in adapter.sums if name in producers and producers[name].op_type == "Add"]
        if adapter.weight and sums and not is_shared(adapter.weight, [_layer_output(each, producers) for each in sums]):
            merging.append(adapter)
    if not merging:
        return array_of
    for name in (name for adapter in reversed(merging) for name in adapter.sums if name in producers):
        addition = producers[name]  # its first operand takes back its name
        producers[name] = producers[addition.inputs[0]]
        producers[name].set_output(0, name)
        addition.set_output(0, "")
    document.prune()
    if remaining := [each for each in adapters if each not in merging]:
        _record(document, base, remaining)
    else:
        remove_record(document, KEY)
        document.roles |= {name: replace(document.roles[name], trains=True) for name in base if name in document.roles}

    def merged(name: str) -> Array:
        array = array_of(name)
        for adapter in (each for each in merging if each.weight == name):
            down, up = (array_of(each).astype(widened(array.dtype)) for each in (adapter.down, adapter.up))
            change = (down * adapter.scale) @ up
            array = (array + (change.T if adapter.transposed else change)).astype(array.dtype, copy=False)
        return array

    return merged


def _layer_output(addition: FileNode, producers: Mapping[str, FileNode]) -> str:
    """A layer that has been adapted again has the later adapter's sum in between."""
    while (inner := producers.get(addition.inputs[0])) and inner.op_type == "Add":
        addition = inner
    return str(addition.inputs[0])
