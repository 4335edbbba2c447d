"""Matrices that are stored in GGUF's quantized blocks.

Each row of such a matrix is a sequence of blocks. A block holds 32 or 256 elements as small integers, together with the
scales that turn those into floats. The matrix is kept as the bytes of its file, with a row of bytes for each row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benday.base.mapped import copied_out, release
from benday.ir.types import FLOAT32, Array, Shape


class BlockSize(NamedTuple):
    """How many elements one block holds, and how many bytes it takes."""

    elements: int
    bytes: int


#: The types that Benday computes with, by their names in GGUF.
BLOCK_SIZES = {
    "Q8_0": BlockSize(32, 34),
    "Q4_0": BlockSize(32, 18),
    "Q4_1": BlockSize(32, 20),
    "Q5_0": BlockSize(32, 22),
    "Q5_1": BlockSize(32, 24),
    "Q2_K": BlockSize(256, 84),
    "Q3_K": BlockSize(256, 110),
    "Q4_K": BlockSize(256, 144),
    "Q5_K": BlockSize(256, 176),
    "Q6_K": BlockSize(256, 210),
    "IQ4_NL": BlockSize(32, 18),
    "IQ4_XS": BlockSize(256, 136),
}


class Encoding(NamedTuple):
    """How the bytes of a quantized weight stand for its values."""

    block_type: str  # a key of `BLOCK_SIZES`
    #: If it is not zero, the rows form attention heads of this size, and the file interleaves the two halves of each.
    interleaved_head_size: int = 0
    #: Whether the weight is the transpose of the stored matrix, as in GPT-2's linear layers.
    is_transposed: bool = False

    def row_length(self, row_bytes: int) -> int:
        """Return how many elements a row of so many bytes holds."""
        size = BLOCK_SIZES[self.block_type]
        return row_bytes // size.bytes * size.elements

    def row_bytes(self, row_length: int) -> int:
        """Return how many bytes a row of so many elements takes."""
        size = BLOCK_SIZES[self.block_type]
        return row_length // size.elements * size.bytes

    def stored_rows(self, rows: Array) -> Array:
        """Return where the file has each of those rows."""
        if not self.interleaved_head_size:
            return rows
        in_head = rows % self.interleaved_head_size
        half, in_half = np.divmod(in_head, self.interleaved_head_size // 2)
        return np.asarray(rows - in_head + 2 * in_half + half)


@dataclass(frozen=True, eq=False)
class EncodedMatrix:
    """A quantized weight. Indexing it by rows, as one would an array, dequantizes only those rows."""

    blocks: Array  # uint8, [stored rows, bytes of a row]
    encoding: Encoding

    @property
    def shape(self) -> Shape:
        stored_shape = len(self.blocks), self.encoding.row_length(self.blocks.shape[1])
        return stored_shape[::-1] if self.encoding.is_transposed else stored_shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | list[int]) -> Array:
        if self.encoding.is_transposed:
            return self._dequantize(slice(None)).T[rows]
        return self._dequantize(rows)

    def decoded(self) -> Array:
        """Return the whole weight in float32."""
        return self[:]

    def _dequantize(self, rows: slice | list[int]) -> Array:
        import gguf  # only a job with a GGUF file pays for the import

        if self.encoding.interleaved_head_size:
            rows = self.encoding.stored_rows(np.arange(len(self.blocks))[rows]).tolist()
        chosen = self.blocks[rows]
        chosen = copied_out(chosen) if isinstance(rows, slice) else chosen
        release(self.blocks)
        with np.errstate(invalid="ignore", over="ignore"):  # scales that are not finite show in the result
            values = gguf.dequantize(chosen, gguf.GGMLQuantizationType[self.encoding.block_type])
        return np.asarray(values, FLOAT32)
