"""Low-rank adapters: adding them to a model's linear layers, and merging them back."""

import fnmatch
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from benday.arguments import positive_number, whole_number
from benday.errors import InputError, ModelError, suggest
from benday.ir.types import Array, DType, is_float, widened
from benday.onnx_io.document import Document, Role
from benday.onnx_io.protos import all_graphs, all_nodes, attribute_value, defined_names, fresh_name, replace_all
from benday.onnx_io.records import read_record, remove_record, trusting, write_record
from benday.onnx_io.roles import module_name, readers

KEY, VERSION = "benday.lora", 1
#: A layer with so many outputs scores a vocabulary. An adapter there would force its logits to exist whole.
VOCABULARY = 16_000
MOST_RANK = 4096


@dataclass
class Layer:
    """A node that multiplies its first input by an initializer."""

    node: onnx.NodeProto
    weight: str
    is_transposed: bool  # it is stored as [outputs, inputs]
    shape: tuple[int, ...]  # inputs, outputs
    dtype: DType
    is_stored_plainly: bool


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next((float(attribute_value(each)) for each in node.attribute if each.name == name), default)


def _layers(document: Document, base: Collection[str]) -> Iterator[Layer]:
    nodes, arrays = list(all_nodes(document.graph.node)), document.arrays
    producers = {name: node for node in nodes for name in node.output}
    for node in nodes:
        if node.op_type == "MatMulNBits" and node.input[1] in arrays and node.input[2] in arrays:
            shape = (int(_attribute(node, "K", 0)), int(_attribute(node, "N", 0)))
            yield Layer(node, node.input[1], False, shape, arrays[node.input[2]].dtype, is_stored_plainly=False)
        if node.op_type not in ("MatMul", "Gemm") or node.domain:
            continue
        name, is_transposed, dtype = node.input[1], bool(_attribute(node, "transB", 0)), None
        while (step := producers.get(name)) and step.op_type in ("Identity", "Transpose", "DequantizeLinear", "Cast"):
            is_transposed ^= step.op_type == "Transpose" and [list(each.ints) for each in step.attribute] != [[0, 1]]
            if code := _attribute(step, "to", _attribute(step, "output_dtype", 0)):
                dtype = dtype or helper.tensor_dtype_to_np_dtype(int(code))
            elif step.op_type == "DequantizeLinear":
                dtype = dtype or (arrays[step.input[1]].dtype if step.input[1] in arrays else np.dtype(np.float32))
            name = step.input[0]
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
    for target in [targets] if isinstance(targets, str) else targets:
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


def _other_uses(document: Document, layers: list[Layer]) -> Callable[[str], bool]:
    """Whether anything but these layers reads a weight's values."""
    uses, outputs = readers(document), document.outputs
    own = {layer.node.output[0] for layer in layers}

    def has_other_uses(name: str) -> bool:
        return name in outputs or any(
            has_other_uses(node.output[0])
            if node.op_type in ("Identity", "Transpose", "Cast", "DequantizeLinear")
            else node.op_type != "Shape" and not (position == 1 and node.output[0] in own)
            for node, position in uses.get(name, ())
        )

    return has_other_uses


def add_adapters(
    source: Document, rank: int, alpha: float, targets: Iterable[str] | str | None, spared: Collection[str] = ()
) -> Document:
    """A copy whose parameters are the adapters and `spared`."""
    document, rank = source.copy(), whole_number("rank", rank, 1, MOST_RANK)
    scale = positive_number("alpha", alpha) / rank
    record = read_record(document, KEY, VERSION, {"base": document.parameter_names, "adapters": []})
    earlier = {name for adapter in record["adapters"] for name in (adapter["down"], adapter["up"])}
    every = [
        layer
        for layer in _layers(document, {*record["base"], *document.parameter_names})
        if layer.weight not in {*earlier, *spared}
    ]
    is_shared = _other_uses(document, every)
    plain = [layer for layer in every if not is_shared(layer.weight) and layer.shape[1] < VOCABULARY]
    layers = plain if targets is None else _chosen(document, every, targets)
    if not layers:
        raise ModelError("The model has no MatMul or Gemm weight to adapt. Train it without LoRA, or name targets.")
    for name in set(document.parameter_names) - set(spared):
        document.roles[name] = replace(document.roles[name], trains=False, reason="the base of LoRA")
    taken, random = defined_names(document.graph), np.random.default_rng(0)
    groups: dict[tuple[str, bool], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.weight, layer.is_transposed), []).append(layer)
    merging = {w for w, flag in groups if groups[w, flag][0].is_stored_plainly and not is_shared(w)}
    merging -= {weight for weight, flag in groups if (weight, not flag) in groups}
    branches: dict[str, list[onnx.NodeProto]] = {}
    for (weight, is_transposed), group in groups.items():
        (inputs, outputs), dtype = group[0].shape, group[0].dtype
        stem = _module_names(document, group[0])[0].removesuffix(".weight")
        down, up = (fresh_name(f"{stem}.lora_{side}", taken) for side in "AB")
        first_values = random.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs), np.zeros((rank, outputs))
        for name, values in zip((down, up), first_values, strict=True):
            document.add_initializer(name, values.astype(dtype), Role(True, "a LoRA adapter"))
        made = [_branch(layer, down, up, scale, taken) for layer in group]
        branches |= {nodes[-1].input[0]: nodes for nodes in made}
        sums = [nodes[-1].output[0] for nodes in made]
        adapter = {"down": down, "up": up, "scale": scale, "transposed": is_transposed, "sums": sums}
        record["adapters"].append(adapter | {"weight": weight if weight in merging else None})
    for graph in reversed(all_graphs(document.graph)):
        replace_all(
            graph.node, (each for node in graph.node for each in (node, *branches.get("".join(node.output[:1]), ())))
        )
    write_record(document, KEY, VERSION, record)
    return document


def _branch(layer: Layer, down: str, up: str, scale: float, taken: set[str]) -> list[onnx.NodeProto]:
    """The nodes that follow the layer's. They take over the name of its output."""
    node, nodes = layer.node, []

    def add(op_type: str, *inputs: str, **attributes: onnx.TensorProto) -> str:
        nodes.append(helper.make_node(op_type, inputs, [fresh_name(f"{down}/{op_type}", taken)], **attributes))  # type: ignore[arg-type]
        return str(nodes[-1].output[0])

    x = add("Transpose", node.input[0]) if _attribute(node, "transA", 0) else node.input[0]
    factor = onnx.numpy_helper.from_array(np.array(scale * _attribute(node, "alpha", 1), layer.dtype))
    change = add("MatMul", add("Mul", add("MatMul", x, down), add("Constant", value=factor)), up)
    result, node.output[0] = node.output[0], fresh_name(f"{down}/base", taken)
    return [*nodes, helper.make_node("Add", [node.output[0], change], [result])]


def merge_adapters(document: Document, array_of: Callable[[str], Array]) -> Callable[[str], Array]:
    """Takes out the adapters that can be merged, and returns `array_of` for what is left. It merges when asked."""
    record = read_record(document, KEY, VERSION, {"adapters": []})
    merging = [each for each in record["adapters"] if each["weight"]]
    if not merging:
        return array_of
    producers = {name: node for node in all_nodes(document.graph.node) for name in node.output}
    with trusting(KEY):
        for name in (name for adapter in reversed(merging) for name in adapter["sums"] if name in producers):
            addition = producers[name]  # its first operand takes back its name
            producers[addition.input[0]].output[0], addition.output[0] = name, ""
            producers[name] = producers[addition.input[0]]
    document.prune()
    record["adapters"] = [each for each in record["adapters"] if not each["weight"]]
    write_record(document, KEY, VERSION, record)
    if not record["adapters"]:
        remove_record(document, KEY)
        document.roles |= {n: replace(document.roles[n], trains=True) for n in record["base"] if n in document.roles}

    def merged(name: str) -> Array:
        array = array_of(name)
        for adapter in (each for each in merging if each["weight"] == name):
            down, up = (array_of(adapter[side]).astype(widened(array.dtype)) for side in ("down", "up"))
            change = (down * adapter["scale"]) @ up
            array = (array + (change.T if adapter["transposed"] else change)).astype(array.dtype, copy=False)
        return array

    return merged
