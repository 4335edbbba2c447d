"""Low-rank adapters: adding them to a model's linear layers, and merging them back."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from benday.base.names import fresh_name
from benday.formats.onnx.editing import insert_nodes, split_fused_gemms
from benday.formats.onnx.graph import Document, Role
from benday.formats.onnx.nodes import FileNode, NewNode
from benday.formats.onnx.records import read_record, remove_record, trusting, write_record
from benday.ir.types import Array, is_float, widened
from benday.models.adapters import LORA_BASE, Factors, LoraSettings, joined_by_module, nothing_to_adapt, targeted_layers
from benday.models.onnx.layers import Layer, is_read_elsewhere, linear_layers, module_names, usual_layers
from benday.models.onnx.token_rows import attach_token_rows, merge_token_rows, token_rows_of, without_token_rows

KEY, VERSION = "benday.lora", 1


@dataclass
class Adapter:
    """It adds `scale * x @ down @ up` to some layers."""

    weight: str | None  # that of the layers, unless it is quantized
    down: str
    up: str
    scale: float
    transposed: bool  # the weight is stored as [outputs, inputs]
    sums: list[str]  # the outputs of the Add nodes that join it to each layer

    @property
    def module(self) -> str:
        return self.down.rpartition(".lora_A")[0]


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


def write_adapters(document: Document, base: list[str], adapters: list[Adapter]) -> None:
    """Record the adapters, and the parameters from before any was added."""
    write_record(document, KEY, VERSION, {"base": base, "adapters": list(map(asdict, adapters))})


def base_names(document: Document) -> list[str]:
    """The weights that adapters have frozen."""
    base = (name for name in _recorded(document)[0] if name in document.roles and not document.roles[name].trains)
    return [name for name in base if is_float(document.arrays[name].dtype)]


def adaptable_layers(document: Document, spared: Collection[str]) -> list[Layer]:
    base, adapters = _recorded(document)
    left_alone = {*spared, *(name for each in adapters for name in (each.down, each.up))}
    return [
        each for each in linear_layers(document, {*base, *document.parameter_names}) if each.weight not in left_alone
    ]


def _stem(document: Document, layer: Layer) -> str:
    return module_names(document, layer)[0].removesuffix(".weight")


def add_adapters(
    source: Document,
    rank: int,
    alpha: float,
    targets: Iterable[str] | str | None,
    spared: Collection[str] = (),
    seed: int = 0,
) -> Document:
    """A copy whose parameters are the adapters, `spared`, and any trainable rows of tokens."""
    document, settings = without_token_rows(source), LoraSettings.checked(rank, alpha, seed)
    split_fused_gemms(document)
    candidates = adaptable_layers(document, spared)
    if targets is None:
        layers = usual_layers(document, candidates)
    else:
        layers = targeted_layers(candidates, partial(module_names, document), targets)
    if not layers:
        raise nothing_to_adapt(bool(candidates))
    groups: dict[tuple[str, bool], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.weight, layer.is_transposed), []).append(layer)
    planned = [(group, settings.initial_factors(_stem(document, group[0]), group[0])) for group in groups.values()]
    _attach(document, planned, spared)
    for rows in token_rows_of(source, source.arrays.__getitem__):
        attach_token_rows(document, rows)
    return document


def factors_of(document: Document, array_of: Callable[[str], Array]) -> list[Factors]:
    adapters = recorded_adapters(document)
    return joined_by_module(Factors(x.module, array_of(x.down), array_of(x.up), x.scale) for x in adapters)


def recorded_adapters(document: Document) -> list[Adapter]:
    return _recorded(document)[1]


def adapter_names(document: Document) -> set[str]:
    return {name for each in _recorded(document)[1] for name in (each.down, each.up)}


def adapted_names(document: Document) -> list[str]:
    """The weights that adapters are merged into."""
    return list(dict.fromkeys(each.weight for each in _recorded(document)[1] if each.weight))


def keep_unmerged(document: Document, weights: Collection[str]) -> None:
    """Their layers no longer read them."""
    base, adapters = _recorded(document)
    if adapters:
        write_adapters(
            document, base, [replace(each, weight=None) if each.weight in weights else each for each in adapters]
        )


def _attach(document: Document, planned: list[tuple[list[Layer], Factors]], spared: Collection[str]) -> None:
    (base, adapters), taken = _recorded(document), document.all_tensor_names
    for name in set(document.parameter_names) - set(spared):
        document.roles[name] = replace(document.roles[name], trains=False, reason=LORA_BASE)
    branches: dict[str, list[NewNode]] = {}
    for group, factors in planned:
        first, (down, up) = group[0], (fresh_name(f"{factors.module}.lora_{side}", taken) for side in "AB")
        for name, values in ((down, factors.down), (up, factors.up)):
            document.add_initializer(name, values.astype(first.dtype, order="C"), Role(True, "a LoRA adapter"))
        made = [_branch(layer, down, up, factors.scale, taken) for layer in group]
        branches |= {nodes[-1].inputs[0]: nodes for nodes in made}
        weight, sums = first.weight if first.is_stored_plainly else None, [nodes[-1].output for nodes in made]
        adapters.append(Adapter(weight, down, up, factors.scale, first.is_transposed, sums))
    insert_nodes(document, branches)
    write_adapters(document, base, adapters)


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
    array_of = merge_token_rows(document, array_of)
    (base, adapters), merging = _recorded(document), list[Adapter]()
    producers = document.all_producers
    is_shared = is_read_elsewhere(document)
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
        write_adapters(document, base, remaining)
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
