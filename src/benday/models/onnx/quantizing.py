"""Turns a model's linear layers into MatMulNBits nodes, and finds the weights that those stand for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from benday.base.names import fresh_name
from benday.formats.onnx.editing import has_broadcasting, import_domain, replace_nodes, split_fused_gemms
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.nodes import NewNode
from benday.importer.node import MICROSOFT
from benday.ir.types import FLOAT16, FLOAT32, Array, is_float
from benday.models.adapters import (
    QUANTIZED_MODEL,
    Quantized,
    check_bits,
    nothing_to_quantize,
    quantize_weights,
    warn_of_stacked_weights,
)
from benday.models.onnx.layers import Layer, module_names, stacked_weights, usual_layers
from benday.models.onnx.lora import adaptable_layers, adapter_names, keep_unmerged
from benday.models.onnx.token_rows import token_row_names
from benday.nn.adapters.blocks import Blocks
from benday.nn.adapters.quantized import CODES

#: What the name of a weight gets for its codes, by whether it was stored as [outputs, inputs].
SUFFIXES = {True: CODES[False], False: CODES[True]}


def quantized(source: OnnxGraph, bits: int, block: int, spared: Collection[str], is_blank: bool) -> OnnxGraph:
    """Return a quantized copy whose matrices are frozen, but for `spared`.

    One that `is_blank` only has the right sizes, for a plan.
    """
    check_bits(bits, block)
    onnx_graph = source.copy()
    split_fused_gemms(onnx_graph)
    layers = _layers_by_weight(onnx_graph, spared)
    originals = [(layer, onnx_graph.arrays[name]) for name, (layer, *_) in layers.items()]
    weights = dict(zip(layers, quantize_weights(originals, bits, block, is_blank), strict=True))
    if not weights:
        raise nothing_to_quantize()
    warn_of_stacked_weights(
        [name for name in stacked_weights(onnx_graph) if name not in _own(onnx_graph, spared)], "Quantization"
    )
    scatter_in_blocks(onnx_graph, weights, spared)
    return onnx_graph


def _own(onnx_graph: OnnxGraph, spared: Collection[str]) -> set[str]:
    """Return the weights that stay as they are, trainable or not."""
    rows = token_row_names(onnx_graph)
    return {*spared, *adapter_names(onnx_graph), *rows.keys(), *rows.values()}


def _layers_by_weight(onnx_graph: OnnxGraph, spared: Collection[str]) -> dict[str, list[Layer]]:
    """Return the layers to quantize, by weight.

    Embeddings and a head that scores the vocabulary are left out, as they lose the most.
    """
    found: dict[str, list[Layer]] = {}
    for layer in usual_layers(onnx_graph, adaptable_layers(onnx_graph, _own(onnx_graph, spared))):
        found.setdefault(layer.weight, []).append(layer)
    outermost = {node.outputs for node in onnx_graph.nodes} if has_broadcasting(onnx_graph) else set()

    def fits(layer: Layer, first: Layer) -> bool:
        node, is_float = layer.node, layer.is_stored_plainly and layer.dtype in (FLOAT32, FLOAT16)
        is_plain = (node.attribute("alpha", 1), node.attribute("beta", 1), node.attribute("transA", 0)) == (1, 1, 0)
        is_alike = (layer.is_transposed, layer.dtype) == (first.is_transposed, onnx_graph.type_of(layer.weight).dtype)
        return is_float and is_plain and is_alike and node.outputs in outermost and all(layer.shape)

    return {name: layers for name, layers in found.items() if all(fits(layer, layers[0]) for layer in layers)}


def scatter_in_blocks(onnx_graph: OnnxGraph, weights: Mapping[str, Quantized], spared: Collection[str] = ()) -> None:
    """Make the layers of those weights read them in blocks, and freeze all other matrices."""
    taken, replacements = onnx_graph.all_tensor_names, {}
    by_weight: dict[str, list[Layer]] = {}
    for layer in adaptable_layers(onnx_graph, ()):
        by_weight.setdefault(layer.weight, []).append(layer)
    for name, (blocks, is_transposed) in weights.items():
        tables = [fresh_name(name + suffix, taken) for suffix in (SUFFIXES[is_transposed], ".scales", ".zeros")]
        aliases = tuple(dict.fromkeys(module_names(onnx_graph, by_weight[name][0])))
        for table, array, known_as in zip(tables, blocks[:3], (aliases, (), ()), strict=True):
            onnx_graph.add_initializer(table, array, Role(False, "a quantized weight", known_as))
        for node in (layer.node for layer in by_weight[name]):
            form = {"K": blocks.length, "N": len(blocks.codes), "bits": blocks.bits, "block_size": blocks.block}
            bias, result = "".join(node.inputs[2:]), node.outputs[0]
            product = fresh_name(f"{result}/MatMulNBits", taken) if bias else result
            nodes = [NewNode("MatMulNBits", [node.inputs[0], *tables], product, None, form, node.name, MICROSOFT)]
            replacements[node.outputs] = [*nodes, NewNode("Add", [product, bias], result)] if bias else nodes
    replace_nodes(onnx_graph, replacements)
    import_domain(onnx_graph, MICROSOFT)
    keep_unmerged(onnx_graph, weights)
    onnx_graph.prune()
    for name in set(onnx_graph.parameter_names) - _own(onnx_graph, spared):
        if onnx_graph.arrays[name].ndim == 2 and min(onnx_graph.arrays[name].shape) > 1:
            onnx_graph.roles[name] = replace(onnx_graph.roles[name], trains=False, reason=QUANTIZED_MODEL)


def quantized_weights(onnx_graph: OnnxGraph, array_of: Callable[[str], Array]) -> dict[str, Quantized]:
    """Return what `scatter_in_blocks` was given. `array_of` reads the tables of a model that keeps them in a store."""
    found = {}
    for node in (node for node in onnx_graph.nodes if node.op_type == "MatMulNBits"):
        for is_transposed, suffix in SUFFIXES.items():
            if node.inputs[1].endswith(suffix):
                codes, scales, zeros = map(array_of, node.inputs[1:4])
                blocks = Blocks(codes, scales, zeros, node.attribute("K"), node.attribute("bits"))
                found[node.inputs[1].removesuffix(suffix)] = Quantized(blocks, is_transposed)
    return found


def table_names(onnx_graph: OnnxGraph) -> set[str]:
    """Return the names of the quantized matrices' codes, scales and zero points, which are frozen weights.

    A matrix with a table that nodes compute is left out whole, since the compiler can only fold that from constants.
    """
    names: set[str] = set()
    for node in onnx_graph.all_nodes:
        if node.op_type == "MatMulNBits":
            tables = [name for name in node.inputs[1:4] if name]
            if all(name in onnx_graph.roles for name in tables):
                names.update(tables)
    return names


def embedding_names(onnx_graph: OnnxGraph) -> set[str]:
    """Return the names of a quantized model's embeddings, which are frozen weights like its linear layers."""
    names: set[str] = set()
    for node in onnx_graph.all_nodes if table_names(onnx_graph) else ():
        table = onnx_graph.arrays.get(node.inputs[0]) if node.inputs else None
        if table is None or table.ndim != 2:
            continue
        if node.op_type == "Gather" and is_float(table.dtype):
            names.add(node.inputs[0])
    return names
