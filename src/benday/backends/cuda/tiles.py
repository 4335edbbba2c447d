"""What Python must know of native/tiles.cuh."""

from benday.ir.types import DType

SMALLEST_TILE, ROW_PADDING = 16, 16


def tile_bytes(dtype: DType, rows: int, columns: int) -> int:
    return rows * (columns * dtype.itemsize + ROW_PADDING)


def tile_headers(dtype: DType, user: str) -> list[str]:
    return ["tensor_cores.cuh", user] if dtype.itemsize == 2 else [user]
