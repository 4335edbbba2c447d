"""Matrices whose rows are stored in blocks of a few bits, each with a scale and a zero point, as in MatMulNBits.

Their tables are (codes, scales) or (codes, scales, zero points), each with a row for each row of the matrix. The ops
have the attributes `bits`, `block` and `length`, which is that of a row. `MatMulBlocks` also reads GGUF's blocks: it
then has one table, and the attributes `encoding` and `length`.
"""

from collections.abc import Sequence

from benday.base.sizes import ceil_divide
from benday.ir.access import Access, Value
from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.encodings import Encoding
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import BlockProduct, GgufProduct, NBitsProduct, Node
from benday.ir.target import Target
from benday.ir.types import FLOAT32, UINT8, Type, is_float, require
from benday.ops.base import Primitive
from benday.ops.compose import cast, reshape, take, transpose, widen

#: Kernels decode so many elements at a time.
DECODED_RUN = 16
#: Activations that are rounded to int8 have a scale for each so many elements.
ROUNDED_GROUP = 32


def unpacked(packed: Tensor, rows: int, bits: int) -> Tensor:
    """Unpack each byte into its fields of `bits` bits, lowest first."""
    require(packed.dtype == UINT8 and bits in (2, 4, 8), "it takes bytes that hold fields of 2, 4 or 8 bits")
    shifts = packed.graph.constant(range(0, 8, bits), UINT8)
    fields = reshape(packed, (rows, packed.size // rows, 1)).apply("ShiftRight", shifts).apply("And", 2**bits - 1)
    return reshape(fields, (rows, fields.size // rows))


@register
class DecodeBlocks(Definition):
    """Dequantizes the tables into the matrix, of the type `dtype`."""

    can_fold = False
    can_merge = False  # one matrix for several products would stay in memory between them

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        (codes, scales, *zeros), bits, block = inputs, attributes["bits"], attributes["block"]
        require(codes.dtype == UINT8 and bits in (2, 4, 8), "it takes bytes that hold fields of 2, 4 or 8 bits")
        rows, blocks = scales.shape
        fits = blocks == ceil_divide(attributes["length"], block) and codes.size * 8 == scales.size * block * bits
        for zero in zeros:
            fits &= zero.shape == (rows, blocks if is_float(zero.dtype) else ceil_divide(blocks * bits, 8))
        require(fits, f"its weights, scales and zero points do not fit {rows} x {attributes['length']} in blocks")
        return [Type((rows, attributes["length"]), attributes["dtype"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        (codes, scales, *zeros), bits, block = op.inputs, op.attributes["bits"], op.attributes["block"]
        (rows, blocks), middle = scales.shape, 2 ** (bits - 1)
        scales = reshape(widen(scales), (rows, blocks, 1))
        zeros = [
            zero if is_float(zero.dtype) else take(unpacked(zero, rows, bits), {1: range(blocks)}) for zero in zeros
        ]
        levels = cast(reshape(unpacked(codes, rows, bits), (rows, blocks, block)), scales.dtype)
        matrix = (levels - (reshape(cast(zeros[0], scales.dtype), scales.shape) if zeros else middle)) * scales
        return [take(reshape(cast(matrix, op.output.dtype), (rows, blocks * block)), {1: range(op.output.shape[1])})]


def multiply_by_gguf_blocks(x: Tensor, blocks: Tensor, encoding: Encoding, transposed: bool) -> Tensor:
    """Emit `x` times the matrix that `blocks` stand for, or times its transpose."""
    length = encoding.row_length(blocks.shape[1])
    return x.apply("MatMulBlocks", blocks, encoding=encoding, length=length, transposed=transposed)


def decoded_matrix(tables: Sequence[Tensor], attributes: Attributes) -> Tensor:
    """Return the whole matrix that a product with those attributes reads from its tables."""
    return tables[0].graph.emit("DecodeGguf" if "encoding" in attributes else "DecodeBlocks", *tables, **attributes)


def with_rounded_activations(op: Op, target: Target) -> Sequence[Tensor] | None:
    """Return the product again, marked to round its activations to int8, if the target does that and it can."""
    can_round = op.attributes["transposed"] and op.attributes["length"] % ROUNDED_GROUP == 0
    if target.rounds_activations and can_round and "rounds_activations" not in op.attributes:
        return [op.graph.emit(op.type, *op.inputs, **op.attributes, rounds_activations=True)]
    return None


def block_product(op: Op, left: Access, right: Access, tables: Sequence[Access], write: Access) -> BlockProduct:
    """Return the node of a product whose `right` operand is an index into the matrix that the tables hold."""
    still = (0,) * len(write.shape)
    whole = [Access(table.value, (*write.shape, table.size), (*still, 1), table.offset) for table in tables]
    operands, rounds = [left, right, *whole], "rounds_activations" in op.attributes
    if "encoding" in op.attributes:
        return GgufProduct(op, operands, [write], rounds, op.attributes["encoding"])
    return NBitsProduct(op, operands, [write], rounds, op.attributes["bits"], op.attributes["block"])


@register
class MatMulBlocks(Primitive):
    """Maps (x, *tables) to x times the quantized matrix, or its transpose if `transposed`. The tables are row-major."""

    magnitude = "moderate"
    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, columns = inputs[0], inputs[1].shape[0] if attributes["transposed"] else attributes["length"]
        return [Type((*x.shape[:-1], columns), x.dtype)]

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        if any(backward.wanted[1:]):  # only the decomposition has a gradient for the scales
            return None
        attributes = {**op.attributes, "transposed": not op.attributes["transposed"]}
        return [backward.gradient.apply(op.type, *op.inputs[1:], **attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        matrix = decoded_matrix(op.inputs[1:], op.attributes)
        return [op.inputs[0].apply("MatMul", transpose(matrix, (1, 0)) if op.attributes["transposed"] else matrix)]

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        return with_rounded_activations(op, target) if target.decodes_blocks else self.decompose(op)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        (x, *tables), domain, length = reads, op.output.shape, op.attributes["length"]
        shape, still = (*domain, x.shape[-1]), (0,) * (len(domain) - 1)
        left = x.arrange(shape, [*range(len(still)), None, len(still)])
        strides = (length, 1) if op.attributes["transposed"] else (1, length)
        right = Access(Value("matrix", FLOAT32, "index"), shape, (*still, *strides))
        return [block_product(op, left, right, tables, writes[0])]

    def multiplies(self, op: Op) -> float:
        return op.output.size * op.inputs[0].shape[-1]
