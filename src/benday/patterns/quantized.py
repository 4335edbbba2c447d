"""Makes products and embeddings read a quantized matrix as it is stored."""

from benday.ir.graph import Op, Tensor
from benday.ir.target import Target
from benday.ir.types import FLOAT32, UINT8, widened
from benday.ops.arrays.contraction import PRODUCTS, as_einsum
from benday.ops.compose import reshape
from benday.ops.layers.quantized import DECODED_RUN, multiply_by_gguf_blocks
from benday.patterns.edit import Edit
from benday.patterns.matching import made_by
from benday.patterns.rule import Replacement, Rule, Stage


class ReadBlocks(Rule):
    """Folds dequantization into the product, which decodes a block at a time, so no matrix of floats exists."""

    stage = Stage.FOLDING
    roots = PRODUCTS

    def rewrite(self, op: Op, edit: Edit) -> None:
        transposing = made_by(op.inputs[1], "Transpose")
        decoding = readable_decoding((transposing or op).inputs[-1], edit.target)
        if not decoding:
            return
        (left, right, result), x, _ = as_einsum(op)
        right = tuple(right[transposing.attributes["perm"].index(axis)] for axis in range(2)) if transposing else right
        ends = (*result[-1:], *left[-1:])
        if left[:-1] != result[:-1] or right not in (ends, ends[::-1]) or not x.size:
            return
        if decoding.type == "DecodeGguf":
            product = multiply_by_gguf_blocks(x, decoding.inputs[0], decoding.attributes["encoding"], right == ends)
        else:
            product = x.apply("MatMulBlocks", *decoding.inputs, **decoding.attributes, transposed=right == ends)
        edit.replace(op, [product])


class ReadGroupedBlocks(Rule):
    """Folds dequantization into the grouped product of a layer's experts."""

    stage = Stage.FOLDING
    roots = ("GroupedMatMul",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        x, offsets, matrices = op.inputs
        if decoding := readable_decoding(matrices, edit.target):
            attributes = {"length": matrices.shape[1], **decoding.attributes, **op.attributes}
            edit.replace(op, [x.apply("GroupedMatMulBlocks", offsets, *decoding.inputs, **attributes)])


class GatherBlocks(Replacement):
    """An embedding in GGUF's blocks looks up the bytes of its rows, and decodes only those."""

    roots = ("Gather",)

    def replacement(self, op: Op) -> Tensor | None:
        table, indices = op.inputs
        decoding = made_by(table, "DecodeGguf")
        if not decoding or op.attributes["axis"] != 0 or decoding.attributes["encoding"].interleaved_head_size:
            return None
        rows = decoding.inputs[0].apply("Gather", reshape(indices, (indices.size,)), axis=0)
        return reshape(rows.apply("DecodeGguf", **decoding.attributes), op.output.shape)


def readable_decoding(matrix: Tensor, target: Target) -> Op | None:
    """Return the op that dequantizes `matrix`, if the target's products can read its tables in its place."""
    decoding = made_by(matrix, "DecodeBlocks") or made_by(matrix, "DecodeGguf")
    if not target.decodes_blocks or not decoding or matrix.shape[0] < 2 or not all(map(_is_row_major, decoding.inputs)):
        return None
    return decoding if decoding.type == "DecodeGguf" or _has_readable_tables(decoding) else None


def _is_row_major(table: Tensor) -> bool:
    """Return whether the table is a frozen weight or a constant that lies in one piece, as the kernel reads it."""
    while reshaping := made_by(table, "Reshape"):
        table = reshaping.inputs[0]
    return table.is_frozen or (table.value is not None and table.value.flags.c_contiguous)


def _has_readable_tables(decoding: Op) -> bool:
    length, block = decoding.output.shape[1], decoding.attributes["block"]
    has_types = widened(decoding.output.dtype) == widened(decoding.inputs[1].dtype) == FLOAT32
    has_runs = length > 0 and length % DECODED_RUN == block % DECODED_RUN == 0 and block.bit_count() == 1
    has_whole_zeros = all(operand.dtype == UINT8 for operand in decoding.inputs[2:])
    return has_types and has_runs and has_whole_zeros and decoding.attributes["bits"] in (4, 8)


RULES: list[Rule] = [ReadBlocks(), ReadGroupedBlocks(), GatherBlocks()]
