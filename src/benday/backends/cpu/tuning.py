"""What a back end's settings say about its kernels."""

from typing import NamedTuple

from benday.base.system import Bfloat16Method
from benday.ir.types import DType


class Blocks(NamedTuple):
    """The sizes, in elements, that bound a kernel's scratch memory and stack. These suit a desktop's caches."""

    # Of a product:
    depth: int = 384
    columns: int = 192
    low_precision_columns: int = 384  # packed in 16 bits, they take as many bytes
    widest: int = 1024  # the columns of a shallow one
    rows: int = 528
    strip: int = 48  # the rows that are finished together
    # Of a reduction:
    sums: int = 512  # side by side, on the stack
    kept_row: int = 1 << 14  # the values along a longer row are computed again for each pass over it


class Tuning(NamedTuple):
    """The settings that decide how the CPU's kernels are built."""

    threads: int
    has_gemv: bool = False
    low_precision: DType | None = None
    blocks: Blocks = Blocks()
    bfloat16_method: Bfloat16Method = "widening"
