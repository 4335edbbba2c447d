"""The frozen weights and constants of a library, in a few read-only blocks."""

from collections.abc import Hashable
from pathlib import Path

import numpy as np

from benday.backends.cpu.standalone.text import ROW_BYTES, byte_rows
from benday.base.sizes import ceil_divide, round_up
from benday.ir.types import UINT8, Array

#: A compiler takes several times a block's size in memory. A larger array has a block to itself.
BLOCK_BYTES = 32 << 20
OPENING = """/* Frozen weights and constants, as little-endian bytes. */
#if __GNUC__ >= 15 || __clang_major__ >= 21
#pragma GCC diagnostic ignored "-Wunterminated-string-initialization"
#endif

"""


class Constants:
    """Lays constant arrays out in aligned blocks, and writes each block as a C file."""

    def __init__(self, name: str, alignment: int) -> None:
        self._name, self._alignment = name, alignment
        self._blocks: list[dict[int, Array]] = []  # each array by its offset
        self._end = 0  # of the last block
        self._addresses: dict[Hashable, str] = {}

    @property
    def symbols(self) -> list[str]:
        return [f"{self._name}_constants{number + 1}" for number in range(len(self._blocks))]

    def address(self, key: Hashable, content: Array) -> str:
        """Place `content`, an array of bytes, and return its address as a C expression.

        Arrays with equal keys share one place.
        """
        if key not in self._addresses:
            if not self._blocks or self._end + content.size > BLOCK_BYTES:
                self._blocks.append({})
                self._end = 0
            self._blocks[-1][self._end] = content
            self._addresses[key] = f"(const char *){self.symbols[-1]} + {self._end}"
            self._end += round_up(max(content.size, 1), self._alignment)
        return self._addresses[key]

    def write(self, folder: Path) -> None:
        for symbol, arrays in zip(self.symbols, self._blocks, strict=True):
            block = np.zeros(max(1, *(offset + array.size for offset, array in arrays.items())), UINT8)
            for offset, array in arrays.items():
                block[offset : offset + array.size] = array
            shape = f"[{ceil_divide(block.size, ROW_BYTES)}][{ROW_BYTES}]"
            with (folder / f"{symbol}.c").open("xb") as file:
                file.write(f"{OPENING}_Alignas({self._alignment}) const unsigned char {symbol}{shape} = {{\n".encode())
                file.writelines(byte_rows(block))
                file.write(b"};\n")
