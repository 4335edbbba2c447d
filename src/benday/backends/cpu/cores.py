"""The versions of the matmul core, each named by the type in which it multiplies, and which of them a kernel calls."""

from collections.abc import Iterable

from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.rounding import product_type
from benday.backends.cpu.tuning import Tuning
from benday.base.sizes import round_up
from benday.ir.nodes import Node, WinogradProduct
from benday.ir.types import BFLOAT16, FLOAT32, FLOAT64, INT16, DType

#: The macro that makes native/matmul.h each core.
CORE_MACROS = {FLOAT32: "", FLOAT64: "DOUBLES", BFLOAT16: "ROUNDS_OPERANDS", INT16: "INTEGERS"}
#: Where a product has a shorter side or depth, rounding to int16 takes longer than it saves.
SHORTEST_INT16_SIDE = 32
#: The int16 core's sums of residuals could overflow in a deeper block (native/int16_rounding.h).
DEEPEST_INT16_BLOCK = 2047


def core_for(node: Node, tuning: Tuning, suits_int16: bool) -> DType:
    """Return the core for a product or for attention. `suits_int16` says whether its shapes repay that rounding."""
    usual = product_type(node, tuning.low_precision)
    if isinstance(node, WinogradProduct):  # its operands need more digits than bfloat16 has
        return INT16 if tuning.bfloat16_method in ("int16", "x86 dots") and suits_int16 else usual
    return rounding_core(tuning, suits_int16) if usual == BFLOAT16 else usual


def rounding_core(tuning: Tuning, suits_int16: bool) -> DType:
    """Return the fastest core for a product that may round its operands to bfloat16."""
    if tuning.bfloat16_method != "int16":
        return BFLOAT16
    return INT16 if suits_int16 else FLOAT32


def summed_type(core: DType) -> DType:
    """Return the type of a core's results, and of its scratch memory."""
    return FLOAT64 if core == FLOAT64 else FLOAT32


def packed_right_size(core: DType, columns: int, depth: int) -> int:
    """Return the elements of scratch memory for a packed right operand. `columns` is a whole number of panels."""
    return columns * (round_up(depth, 32) + 2 if core == INT16 else depth)


def packed_left_size(core: DType, rows: int, depth: int) -> int:
    """Return the elements of scratch memory for a strip of the left operand. `rows` is a whole number of tiles."""
    return round_up(rows, 16) * round_up(depth, 32) if core == INT16 else rows * depth + 32


def cores_called(sources: Iterable[str]) -> list[DType]:
    """Return the cores that kernels with those sources call."""
    text = "".join(sources)
    return [core for core in CORE_MACROS if f"worker->core_{stored_type(core)}->" in text]
