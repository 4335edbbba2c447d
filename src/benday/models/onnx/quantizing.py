"""Turns a model's linear layers into MatMulNBits nodes, and finds the weights that those stand for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from benday.base.names import fresh_name
from benday.formats.onnx.editing import has_broadcasting, import_domain, replace_nodes, split_fused_gemms
from benday.formats.onnx.graph import Document, Role
from benday.formats.onnx.nodes import NewNode
from benday.importer.node import MICROSOFT
from benday.ir.types import FLOAT16, FLOAT32, Array, is_float
from benday.models.adapters import QUANTIZED_MODEL, Quantized, check_bits, nothing_to_quantize, quantize_weight
from benday.models.onnx.layers import Layer, module_names, usual_layers
from benday.models.onnx.lora import adaptable_layers, adapter_names, keep_unmerged
from benday.models.onnx.token_rows import token_row_names
from benday.nn.adapters.blocks import Blocks
from benday.nn.adapters.quantized import CODES

#: What the name of a weight gets for its codes, by whether it was stored as [outputs, inputs].
SUFFIXES = {True: CODES[False], False: CODES[True]}


def quantized(source: Document, bits: int, block: int, spared: Collection[str], is_blank: bool) -> Document:
    """A copy whose matrices are frozen, but for `spared`. One that `is_blank` has the right sizes, for a plan."""
    check_bits(bits, block)
    document, weights = source.copy(), dict[str, Quantized]()
    split_fused_gemms(document)
    for name, (layer, *_) in _layers_by_weight(document, spared).items():
        weights[name] = quantize_weight(layer, document.arrays[name], bits, block, is_blank)
    if not weights:
        raise nothing_to_quantize()
    put_in_blocks(document, weights, spared)
    return document


def _own(document: Document, spared: Collection[str]) -> set[str]:
    """The weights that stay as they are, trainable or not."""
    rows = token_row_names(document)
    return {*spared, *adapter_names(document), *rows.keys(), *rows.values()}


def _layers_by_weight(document: Document, spared: Collection[str]) -> dict[str, list[Layer]]:
    """Embeddings and a head that scores the vocabulary are left out, as they lose the most."""
    found: dict[str, list[Layer]] = {}
    for layer in usual_layers(document, adaptable_layers(document, _own(document, spared))):
        found.setdefault(layer.weight, []).append(layer)
    outermost = {node.outputs for node in document.nodes} if has_broadcasting(document) else set()

    def fits(layer: Layer, first: Layer) -> bool:
        node, is_float = layer.node, layer.is_stored_plainly and layer.dtype in (FLOAT32, FLOAT16)
        is_plain = (node.attribute("alpha", 1), node.attribute("beta", 1), node.attribute("transA", 0)) == (1, 1, 0)
        is_alike = (layer.is_transposed, layer.dtype) == (first.is_transposed, document.type_of(layer.weight).dtype)
        return is_float and is_plain and is_alike and node.outputs in outermost and all(layer.shape)

    return {name: layers for name, layers in found.items() if all(fits(each, layers[0]) for each in layers)}


def put_in_blocks(document: Document, weights: Mapping[str, Quantized], spared: Collection[str] = ()) -> None:
    """Has the layers of those weights read them in blocks, and freezes all other matrices."""
    taken, replacements = document.all_tensor_names, {}
    by_weight: dict[str, list[Layer]] = {}
    for layer in adaptable_layers(document, ()):
        by_weight.setdefault(layer.weight, []).append(layer)
    for name, (blocks, is_transposed) in weights.items():
        tables = [fresh_name(name + each, taken) for each in (SUFFIXES[is_transposed], ".scales", ".zeros")]
        aliases = tuple(dict.fromkeys(module_names(document, by_weight[name][0])))
        for table, array, known_as in zip(tables, blocks[:3], (aliases, (), ()), strict=True):
            document.add_initializer(table, array, Role(False, "a quantized weight", known_as))
        for node in (layer.node for layer in by_weight[name]):
            form = {"K": blocks.length, "N": len(blocks.codes), "bits": blocks.bits, "block_size": blocks.block}
            bias, result = "".join(node.inputs[2:]), node.outputs[0]
            product = fresh_name(f"{result}/MatMulNBits", taken) if bias else result
            nodes = [NewNode("MatMulNBits", [node.inputs[0], *tables], product, None, form, node.name, MICROSOFT)]
            replacements[node.outputs] = [*nodes, NewNode("Add", [product, bias], result)] if bias else nodes
    replace_nodes(document, replacements)
    import_domain(document, MICROSOFT)
    keep_unmerged(document, weights)
    document.prune()
    for name in set(document.parameter_names) - _own(document, spared):
        if document.arrays[name].ndim == 2 and min(document.arrays[name].shape) > 1:
            document.roles[name] = replace(document.roles[name], trains=False, reason=QUANTIZED_MODEL)


def quantized_weights(document: Document, array_of: Callable[[str], Array]) -> dict[str, Quantized]:
    """Return what `put_in_blocks` was given. `array_of` reads the tables of a model that keeps them in a store."""
    found = {}
    for node in (node for node in document.nodes if node.op_type == "MatMulNBits"):
        for is_transposed, suffix in SUFFIXES.items():
            if node.inputs[1].endswith(suffix):
                codes, scales, zeros = map(array_of, node.inputs[1:4])
                blocks = Blocks(codes, scales, zeros, node.attribute("K"), node.attribute("bits"))
                found[node.inputs[1].removesuffix(suffix)] = Quantized(blocks, is_transposed)
    return found


def table_names(document: Document) -> set[str]:
    """Return the names of the quantized matrices' codes, scales and zero points, which are frozen weights.

    A matrix with a table that nodes compute is left out whole, since the compiler can only fold that from constants.
    """
    names: set[str] = set()
    for node in document.all_nodes:
        if node.op_type == "MatMulNBits":
            tables = [name for name in node.inputs[1:4] if name]
            if all(name in document.roles for name in tables):
                names.update(tables)
    return names


def embedding_names(document: Document) -> set[str]:
    """Return the names of a quantized model's embeddings, which are frozen weights like its linear layers."""
    names: set[str] = set()
    for node in document.all_nodes if table_names(document) else ():
        table = document.arrays.get(node.inputs[0]) if node.inputs else None
        if table is None or table.ndim != 2:
            continue
        if node.op_type == "Gather" and is_float(table.dtype):
            names.add(node.inputs[0])
    return names
