"""Makes a product read a quantized matrix as it is stored."""

from benday.ir.graph import Op, Tensor
from benday.ir.types import FLOAT32, UINT8, widened
from benday.ops.arrays.contraction import PRODUCTS, as_einsum
from benday.ops.layers.quantized import DECODED_RUN
from benday.patterns.edit import Edit
from benday.patterns.matching import made_by
from benday.patterns.rule import Rule, Stage


class ReadBlocks(Rule):
    """Folds dequantization into the product, which decodes a block at a time, so no matrix of floats exists."""

    stage = Stage.FOLDING
    roots = PRODUCTS

    def rewrite(self, op: Op, edit: Edit) -> None:
        transposing = made_by(op.inputs[1], "Transpose")
        decoding = made_by((transposing or op).inputs[-1], "DecodeBlocks")
        if not edit.target.decodes_blocks or not decoding or not _is_readable(decoding):
            return
        (left, right, result), x, _ = as_einsum(op)
        right = tuple(right[transposing.attributes["perm"].index(axis)] for axis in range(2)) if transposing else right
        ends = (*result[-1:], *left[-1:])
        if left[:-1] == result[:-1] and right in (ends, ends[::-1]) and x.size:
            edit.replace(
                op, [x.apply("MatMulBlocks", *decoding.inputs, **decoding.attributes, transposed=right == ends)]
            )


def _is_row_major(table: Tensor) -> bool:
    """Return whether the table is a frozen weight or a constant that lies in one piece, as the kernel reads it."""
    while reshaping := made_by(table, "Reshape"):
        table = reshaping.inputs[0]
    return table.is_frozen or (table.value is not None and table.value.flags.c_contiguous)


def _is_readable(decoding: Op) -> bool:
    (rows, length), block = decoding.output.shape, decoding.attributes["block"]
    are_whole = all(map(_is_row_major, decoding.inputs))
    has_types = widened(decoding.output.dtype) == widened(decoding.inputs[1].dtype) == FLOAT32
    has_runs = rows > 1 and length > 0 and length % DECODED_RUN == block % DECODED_RUN == 0 and block.bit_count() == 1
    has_whole_zeros = all(operand.dtype == UINT8 for operand in decoding.inputs[2:])
    return are_whole and has_types and has_runs and has_whole_zeros and decoding.attributes["bits"] in (4, 8)


RULES: list[Rule] = [ReadBlocks()]
