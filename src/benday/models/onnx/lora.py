"""Low-rank adapters: adding them to a model's linear layers, and merging them back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.base.options import option
from benday.formats.onnx.editing import insert_nodes, split_fused_gemms
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.nodes import FileNode, NewNode
from benday.formats.onnx.records import read_record, remove_record, trusting, write_record
from benday.formats.onnx.training_marks import mark_nodes
from benday.ir.types import Array, is_float, widened
from benday.models.adapters import (
    LORA_BASE,
    Factors,
    LoraSettings,
    is_all_linear,
    joined_by_module,
    nothing_to_adapt,
    targeted_layers,
    warn_of_stacked_weights,
)
from benday.models.onnx.layers import (
    Layer,
    is_read_elsewhere,
    linear_layers,
    module_names,
    stacked_weights,
    usual_layers,
)
from benday.models.onnx.token_rows import attach_token_rows, merge_token_rows, token_rows_of, without_token_rows

KEY, VERSION = "benday.lora", 1
#: From this opset on, Dropout takes its ratio as an input and not as an attribute.
RATIO_AS_INPUT = 12


@dataclass
class Adapter:
    """A LoRA adapter, as the graph's metadata records it. It adds `scale * x @ down @ up` to some layers."""

    weight: str | None  # that of the layers, unless it is quantized
    down: str
    up: str
    scale: float
    transposed: bool  # the weight is stored as [outputs, inputs]
    sums: list[str]  # the outputs of the Add nodes that join it to each layer
    dropout: float = 0  # on the adapter's input, in training
    experts: int | None = None  # how many have their matrices in the weight, each with its own factors

    @property
    def module(self) -> str:
        return self.down.rpartition(".lora_A")[0]


def _recorded(onnx_graph: OnnxGraph) -> tuple[list[str], list[Adapter]]:
    """Return the parameters from before any adapter was added, and the adapters."""
    record = read_record(onnx_graph, KEY, VERSION, {"base": onnx_graph.parameter_names, "adapters": []})
    with trusting(KEY):
        adapters = [Adapter(**entry) for entry in record["adapters"]]
        for adapter in adapters:
            adapter.scale, adapter.dropout = float(adapter.scale), float(adapter.dropout)
            adapter.sums = list(map(str, adapter.sums))
            if adapter.weight and not {adapter.weight, adapter.down, adapter.up} <= set(onnx_graph.roles):
                adapter.weight = None
        return list(map(str, record["base"])), adapters


def write_adapters(onnx_graph: OnnxGraph, base: list[str], adapters: list[Adapter]) -> None:
    """Record the adapters, and the parameters from before any was added."""
    write_record(onnx_graph, KEY, VERSION, {"base": base, "adapters": list(map(asdict, adapters))})


def base_names(onnx_graph: OnnxGraph) -> list[str]:
    """Return the weights that adapters have frozen."""
    base = (name for name in _recorded(onnx_graph)[0] if name in onnx_graph.roles and not onnx_graph.roles[name].trains)
    return [name for name in base if is_float(onnx_graph.arrays[name].dtype)]


def adaptable_layers(onnx_graph: OnnxGraph, spared: Collection[str]) -> list[Layer]:
    base, adapters = _recorded(onnx_graph)
    left_alone = {*spared, *(name for adapter in adapters for name in (adapter.down, adapter.up))}
    return [
        layer
        for layer in linear_layers(onnx_graph, {*base, *onnx_graph.parameter_names})
        if layer.weight not in left_alone
    ]


def _stem(onnx_graph: OnnxGraph, layer: Layer) -> str:
    return module_names(onnx_graph, layer)[0].removesuffix(".weight")


def add_adapters(source: OnnxGraph, settings: LoraSettings, spared: Collection[str]) -> OnnxGraph:
    """Return a copy with LoRA adapters, whose parameters are those, `spared`, and any trainable rows of tokens."""
    if settings.dora:
        raise ModelError(
            "DoRA is for pretrained and traced models, and this is an ONNX graph. Load its safetensors, or leave out "
            f"{option('dora')}."
        )
    onnx_graph, targets = without_token_rows(source), settings.targets
    split_fused_gemms(onnx_graph)
    candidates = adaptable_layers(onnx_graph, spared)
    if targets is None or is_all_linear(targets):
        layers = usual_layers(onnx_graph, candidates)
        warn_of_stacked_weights([name for name in stacked_weights(onnx_graph) if name not in spared], "LoRA")
    else:
        layers = targeted_layers(candidates, partial(module_names, onnx_graph), targets)
    if not layers:
        raise nothing_to_adapt(bool(candidates))
    groups: dict[tuple[str, bool], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.weight, layer.is_transposed), []).append(layer)
    planned = [(group, settings.initial_factors(_stem(onnx_graph, group[0]), group[0])) for group in groups.values()]
    _attach(onnx_graph, planned, spared, float(settings.dropout))
    for rows in token_rows_of(source, source.arrays.__getitem__):
        attach_token_rows(onnx_graph, rows)
    return onnx_graph


def factors_of(onnx_graph: OnnxGraph, array_of: Callable[[str], Array]) -> list[Factors]:
    adapters = recorded_adapters(onnx_graph)
    return joined_by_module(Factors(x.module, array_of(x.down), array_of(x.up), x.scale) for x in adapters)


def recorded_adapters(onnx_graph: OnnxGraph) -> list[Adapter]:
    return _recorded(onnx_graph)[1]


def adapter_names(onnx_graph: OnnxGraph) -> set[str]:
    return {name for adapter in _recorded(onnx_graph)[1] for name in (adapter.down, adapter.up)}


def adapted_names(onnx_graph: OnnxGraph) -> list[str]:
    """Return the weights that adapters are merged into."""
    return list(dict.fromkeys(adapter.weight for adapter in _recorded(onnx_graph)[1] if adapter.weight))


def keep_unmerged(onnx_graph: OnnxGraph, weights: Collection[str]) -> None:
    """Record that adapters cannot be merged into these weights, since their layers no longer read them."""
    base, adapters = _recorded(onnx_graph)
    if adapters:
        write_adapters(
            onnx_graph,
            base,
            [replace(adapter, weight=None) if adapter.weight in weights else adapter for adapter in adapters],
        )


def _attach(
    onnx_graph: OnnxGraph, planned: list[tuple[list[Layer], Factors]], spared: Collection[str], dropout: float
) -> None:
    (base, adapters), taken = _recorded(onnx_graph), onnx_graph.all_tensor_names
    for name in set(onnx_graph.parameter_names) - set(spared):
        onnx_graph.roles[name] = replace(onnx_graph.roles[name], trains=False, reason=LORA_BASE)
    branches: dict[str, list[NewNode]] = {}
    for group, factors in planned:
        first, (down, up) = group[0], (fresh_name(f"{factors.module}.lora_{side}", taken) for side in "AB")
        for name, values in ((down, factors.down), (up, factors.up)):
            onnx_graph.add_initializer(name, values.astype(first.dtype, order="C"), Role(True, "a LoRA adapter"))
        made = [_branch(layer, down, up, factors.scale, dropout, onnx_graph.opset or 0, taken) for layer in group]
        branches |= {nodes[-1].inputs[0]: nodes for nodes in made}
        weight, sums = first.weight if first.is_stored_plainly else None, [nodes[-1].output for nodes in made]
        adapters.append(Adapter(weight, down, up, factors.scale, first.is_transposed, sums, dropout))
    insert_nodes(onnx_graph, branches)
    dropouts = [node.output for nodes in branches.values() for node in nodes if node.op_type == "Dropout"]
    mark_nodes(onnx_graph, {output: {} for output in dropouts})  # so that they drop in training alone
    write_adapters(onnx_graph, base, adapters)


def _branch(
    layer: Layer, down: str, up: str, scale: float, dropout: float, opset: int, taken: set[str]
) -> list[NewNode]:
    """Return the adapter's nodes that follow the layer's. They take over the name of its output."""
    node, nodes = layer.node, []

    def add(op_type: str, *inputs: str, value: Array | None = None, **attributes: float) -> str:
        nodes.append(NewNode(op_type, inputs, fresh_name(f"{down}/{op_type}", taken), value, attributes))
        return nodes[-1].output

    x = add("Transpose", node.inputs[0]) if node.attribute("transA") else node.inputs[0]
    if dropout and opset >= RATIO_AS_INPUT:
        x = add("Dropout", x, add("Constant", value=np.array(dropout, np.float32)))
    elif dropout:
        x = add("Dropout", x, ratio=dropout)
    factor = np.array(scale * node.attribute("alpha", 1), layer.dtype)
    change = add("MatMul", add("Mul", add("MatMul", x, down), add("Constant", value=factor)), up)
    result, base = node.outputs[0], fresh_name(f"{down}/base", taken)
    node.set_output(0, base)
    return [*nodes, NewNode("Add", [base, change], result)]


def merge_adapters(onnx_graph: OnnxGraph, array_of: Callable[[str], Array]) -> Callable[[str], Array]:
    """Take out the adapters that can be merged, and return `array_of` for what is left.

    That function merges a weight when it is asked for it.
    """
    array_of = merge_token_rows(onnx_graph, array_of)
    (base, adapters), merging = _recorded(onnx_graph), list[Adapter]()
    producers = onnx_graph.all_producers
    is_shared = is_read_elsewhere(onnx_graph)
    for adapter in adapters:
        sums = [producers[name] for name in adapter.sums if name in producers and producers[name].op_type == "Add"]
        if not (adapter.weight and sums):
            continue
        # Experts are read through several nodes, and nothing else ever reads their weight.
        if adapter.experts or not is_shared(adapter.weight, [_layer_output(node, producers) for node in sums]):
            merging.append(adapter)
    if not merging:
        return array_of
    for name in (name for adapter in reversed(merging) for name in adapter.sums if name in producers):
        addition = producers[name]  # its first operand takes back its name
        producers[name] = producers[addition.inputs[0]]
        producers[name].set_output(0, name)
        addition.set_output(0, "")
    onnx_graph.prune()
    if remaining := [adapter for adapter in adapters if adapter not in merging]:
        write_adapters(onnx_graph, base, remaining)
    else:
        remove_record(onnx_graph, KEY)
        onnx_graph.roles |= {
            name: replace(onnx_graph.roles[name], trains=True) for name in base if name in onnx_graph.roles
        }

    def merged(name: str) -> Array:
        array = array_of(name)
        for adapter in (adapter for adapter in merging if adapter.weight == name):
            down, up = (array_of(factor).astype(widened(array.dtype)) for factor in (adapter.down, adapter.up))
            change = Factors(adapter.module, down, up, adapter.scale).change(slice(None), adapter.transposed)
            array = (array + change).astype(array.dtype, copy=False)
        return array

    return merged


def _layer_output(addition: FileNode, producers: Mapping[str, FileNode]) -> str:
    """Return the output of the layer that an adapter's Add belongs to.

    A layer that has been adapted again has the later adapter's sum in between.
    """
    while (inner := producers.get(addition.inputs[0])) and inner.op_type == "Add":
        addition = inner
    return str(addition.inputs[0])
