"""A matrix in blocks of 4 or 8 bits, as onnxruntime's MatMulNBits stores it."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benday.base.sizes import ceil_divide
from benday.base.system import default_threads
from benday.ir.types import FLOAT32, UINT8, Array, DType

#: Rows are encoded so many elements at a time, which stay in cache.
PIECE = 1 << 16
#: The shares of a block's range that its levels may span. Clipping an outlier can serve the rest better.
SPANS = {4: (1, 0.94, 0.88), 8: (1,)}


class Blocks(NamedTuple):
    """Each element is (code - zero) * scale. Two 4-bit codes or zeros share a byte, the first in its low half."""

    codes: Array  # [rows, blocks, bytes]
    scales: Array  # [rows, blocks]
    zeros: Array  # [rows, bytes]
    length: int  # of a row, whose last block may be padded
    bits: int

    @property
    def block(self) -> int:
        return int(self.codes.shape[2] * 8 // self.bits)

    @staticmethod
    def blank(shape: tuple[int, ...], dtype: DType, bits: int, block: int) -> "Blocks":
        """All zeros, which take no memory until they are written."""
        rows, blocks = shape[0], ceil_divide(shape[1], block)
        codes, zeros = (rows, blocks, block * bits // 8), (rows, ceil_divide(blocks * bits, 8))
        return Blocks(np.zeros(codes, UINT8), np.zeros((rows, blocks), dtype), np.zeros(zeros, UINT8), shape[1], bits)

    def encode(self, matrix: Array) -> None:
        step = max(1, PIECE // (self.scales.shape[1] * self.block))

        @np.errstate(invalid="ignore")  # values that are not finite show in the scales
        def encode_rows(first: int) -> None:
            rows, blocks = slice(first, first + step), self.scales.shape[1]
            padded = np.zeros((len(matrix[rows]), blocks * self.block), FLOAT32)
            padded[:, : self.length] = matrix[rows]
            codes, scales, zeros = _best_levels(padded.reshape(-1, self.block).T.copy(), self.bits)
            self.codes[rows] = self._packed(codes.T).reshape(self.codes[rows].shape)
            self.scales[rows], self.zeros[rows] = scales.reshape(-1, blocks), self._packed(zeros.reshape(-1, blocks))

        with ThreadPoolExecutor(default_threads()) as pool:
            list(pool.map(encode_rows, range(0, len(matrix), step)))

    def _packed(self, fields: Array) -> Array:
        fields = fields.astype(UINT8, order="C")
        if self.bits == 4:
            fields[:, :-1:2] |= fields[:, 1::2] << 4
        return fields[:, :: 8 // self.bits]

    def _unpacked(self, packed: Array) -> Array:
        fields = packed[..., None] >> np.arange(0, 8, self.bits, dtype=UINT8) & 2**self.bits - 1
        return np.asarray(fields.reshape(*packed.shape[:-1], -1), FLOAT32)

    def decoded(self) -> Array:
        zeros = self._unpacked(self.zeros)[:, : self.scales.shape[1], None]
        matrix: Array = (self._unpacked(self.codes) - zeros) * self.scales[..., None]
        return matrix.reshape(len(matrix), -1)[:, : self.length]


def _best_levels(values: Array, bits: int) -> tuple[Array, Array, Array]:
    """Return the codes, scale and zero of each column. Each scale is fitted to its codes, and the closest fit wins."""
    top, low, high = 2**bits - 1, values.min(0, initial=0), values.max(0, initial=0)
    extent = np.where(high == low, 1, high - low)
    zeros, units = np.rint(-low / extent * top), values / extent * top

    def levels_at(span: Array | float) -> tuple[Array, Array, Array]:
        """With the two sums of a least-squares fit."""
        levels = np.rint(units / span)
        np.minimum(np.maximum(levels, -zeros, out=levels), top - zeros, out=levels)
        return levels, np.einsum("ij,ij->j", levels, units), np.maximum(np.einsum("ij,ij->j", levels, levels), 1)

    explained = [product**2 / squares for _, product, squares in map(levels_at, SPANS[bits])]
    levels, product, squares = levels_at(np.array(SPANS[bits], FLOAT32)[np.argmax(explained, 0)])
    return levels + zeros, product / squares * extent / top, zeros
