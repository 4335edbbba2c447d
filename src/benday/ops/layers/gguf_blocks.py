"""Dequantizing GGUF's blocks with elementwise ops.

An embedding decodes the rows that it has looked up in this way, and so does a target whose products cannot read blocks.
The CPU's products use backends/cpu/native/gguf_blocks.h instead, which has the same layouts.
"""

from collections.abc import Callable, Sequence

import numpy as np

from benday.ir.definition import Attributes, Definition, register
from benday.ir.encodings import BLOCK_SIZES, Encoding
from benday.ir.graph import Op, Tensor
from benday.ir.types import FLOAT16, FLOAT32, INT64, UINT8, Type, require
from benday.ops.compose import cast, concat, reshape, take, transpose

INT8, UINT16 = np.dtype(np.int8), np.dtype(np.uint16)
#: What the 16 codes of IQ4_NL and IQ4_XS stand for.
NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@register
class DecodeGguf(Definition):
    """Dequantizes a matrix of bytes, which has the attribute `encoding`, into float32 rows."""

    can_fold = False
    can_merge = False  # one matrix for several products would stay in memory between them

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        encoding: Encoding = attributes["encoding"]
        rows, row_bytes = inputs[0].shape
        has_whole_blocks = inputs[0].dtype == UINT8 and row_bytes % BLOCK_SIZES[encoding.block_type].bytes == 0
        require(has_whole_blocks, f"its rows are not whole blocks of {encoding.block_type}")
        return [Type((rows, encoding.row_length(row_bytes)), FLOAT32)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        encoding: Encoding = op.attributes["encoding"]
        block_bytes, (rows, length) = BLOCK_SIZES[encoding.block_type].bytes, op.output.shape
        blocks = reshape(op.inputs[0], (op.inputs[0].size // block_bytes, block_bytes))
        matrix = DECODERS[encoding.block_type](blocks)
        if head_size := encoding.interleaved_head_size:
            matrix = transpose(reshape(matrix, (rows // head_size, head_size // 2, 2, length)), (0, 2, 1, 3))
        return [reshape(matrix, (rows, length))]


def decoded_weight(blocks: Tensor, encoding: Encoding) -> Tensor:
    """Emit the float32 weight that `blocks` stand for. Patterns later move the decoding into the ops that read it."""
    matrix = blocks.apply("DecodeGguf", encoding=encoding)
    matrix.is_parameter = blocks.is_parameter
    return transpose(matrix, (1, 0)) if encoding.is_transposed else matrix


# Each function below takes or returns tensors with a row for each block.


def _bytes(blocks: Tensor, start: int, count: int) -> Tensor:
    return take(blocks, {1: range(start, start + count)})


def _float16(blocks: Tensor, start: int) -> Tensor:
    """Return the little-endian float16 at byte `start`, as float32."""
    low, high = (cast(_bytes(blocks, position, 1), UINT16) for position in (start, start + 1))
    return cast((low + high * 256).apply("BitCast", to=FLOAT16), FLOAT32)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of `bits` bits. Each run of `run` bytes yields all its lowest fields, then all the next ones."""
    block_count, size = packed.shape
    shifts = reshape(packed.graph.constant(range(0, 8, bits), UINT8), (8 // bits, 1))
    runs = reshape(packed, (block_count, size // run, 1, run))
    fields = runs.apply("ShiftRight", shifts).apply("And", 2**bits - 1)
    return reshape(fields, (block_count, size * 8 // bits))


def _floats(integers: Tensor) -> Tensor:
    return cast(integers, FLOAT32)


def _scaled(levels: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Return `levels * scales + offsets`. A block's levels fall into as many equal groups as it has scales."""
    block_count, groups = scales.shape
    grouped = reshape(levels, (block_count, groups, levels.shape[1] // groups))
    values = grouped * reshape(scales, (block_count, groups, 1))
    return values if offsets is None else values + reshape(offsets, (block_count, groups, 1))


def _nibbles(blocks: Tensor, start: int) -> Tensor:
    """Return the 32 four-bit codes of a small block."""
    return _fields(_bytes(blocks, start, 16), bits=4, run=16)


def _five_bit_codes(blocks: Tensor, start: int) -> Tensor:
    """Return the 32 codes of a small block that has their fifth bits first, and then their low four."""
    return _fields(_bytes(blocks, start, 4), bits=1, run=1) * 16 + _nibbles(blocks, start + 4)


def _nonlinear(codes: Tensor) -> Tensor:
    return codes.graph.constant(NONLINEAR_LEVELS, FLOAT32).apply("Gather", cast(codes, INT64), axis=0)


def _with_six_bit_scales(blocks: Tensor, codes: Tensor) -> Tensor:
    """Scale the codes of Q4_K or Q5_K, whose blocks begin with two factors, eight scales and eight minimums."""
    low_bits_of_last_four = _fields(_bytes(blocks, 12, 4), bits=4, run=4)

    def six_bit_numbers(start: int, low_bits_start: int) -> Tensor:
        packed = _bytes(blocks, start, 4)  # the first four numbers, under the top two bits of the last four
        last_four = packed.apply("ShiftRight", 6) * 16 + _bytes(low_bits_of_last_four, low_bits_start, 4)
        return _floats(concat([packed.apply("And", 63), last_four], 1))

    scales, minimums = six_bit_numbers(4, 0), six_bit_numbers(8, 4)
    return _scaled(_floats(codes), _float16(blocks, 0) * scales, -(_float16(blocks, 2) * minimums))


def _q8_0(blocks: Tensor) -> Tensor:
    return _scaled(_floats(cast(_bytes(blocks, 2, 32), INT8)), _float16(blocks, 0))


def _q4_0(blocks: Tensor) -> Tensor:
    return _scaled(_floats(_nibbles(blocks, 2)) - 8, _float16(blocks, 0))


def _q4_1(blocks: Tensor) -> Tensor:
    return _scaled(_floats(_nibbles(blocks, 4)), _float16(blocks, 0), _float16(blocks, 2))


def _q5_0(blocks: Tensor) -> Tensor:
    return _scaled(_floats(_five_bit_codes(blocks, 2)) - 16, _float16(blocks, 0))


def _q5_1(blocks: Tensor) -> Tensor:
    return _scaled(_floats(_five_bit_codes(blocks, 4)), _float16(blocks, 0), _float16(blocks, 2))


def _q2_k(blocks: Tensor) -> Tensor:
    packed = _bytes(blocks, 0, 16)
    scales, minimums = _floats(packed.apply("And", 15)), _floats(packed.apply("ShiftRight", 4))
    codes = _fields(_bytes(blocks, 16, 64), bits=2, run=32)
    return _scaled(_floats(codes), _float16(blocks, 80) * scales, -(_float16(blocks, 82) * minimums))


def _q3_k(blocks: Tensor) -> Tensor:
    codes = _fields(_bytes(blocks, 0, 32), bits=1, run=32) * 4 + _fields(_bytes(blocks, 32, 64), bits=2, run=32)
    scales = _fields(_bytes(blocks, 96, 8), bits=4, run=8) + _fields(_bytes(blocks, 104, 4), bits=2, run=4) * 16
    return _scaled(_floats(codes) - 4, _float16(blocks, 108) * (_floats(scales) - 32))


def _q4_k(blocks: Tensor) -> Tensor:
    return _with_six_bit_scales(blocks, _fields(_bytes(blocks, 16, 128), bits=4, run=32))


def _q5_k(blocks: Tensor) -> Tensor:
    codes = _fields(_bytes(blocks, 16, 32), bits=1, run=32) * 16 + _fields(_bytes(blocks, 48, 128), bits=4, run=32)
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Tensor) -> Tensor:
    codes = _fields(_bytes(blocks, 0, 128), bits=4, run=64) + _fields(_bytes(blocks, 128, 64), bits=2, run=32) * 16
    scales = cast(_bytes(blocks, 192, 16), INT8)
    return _scaled(_floats(codes) - 32, _float16(blocks, 208) * _floats(scales))


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _scaled(_nonlinear(_nibbles(blocks, 2)), _float16(blocks, 0))


def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = _fields(_bytes(blocks, 2, 2), bits=2, run=1) * 16 + _fields(_bytes(blocks, 4, 4), bits=4, run=1)
    codes = _fields(_bytes(blocks, 8, 128), bits=4, run=16)
    return _scaled(_nonlinear(codes), _float16(blocks, 0) * (_floats(scales) - 32))


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}
