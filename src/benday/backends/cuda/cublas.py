"""cuBLASLt, which NVIDIA's bindings do not cover. The numbers are those of cublasLt.h."""

import ctypes
import warnings
from collections.abc import Sequence
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from benday.backends.cuda.driver import OR_CPU, Card, from_nvidia, missing_extra
from benday.backends.cuda.library import TYPE_CODES, WORKSPACE_BYTES, Layout
from benday.backends.cuda.writer import ALIGNMENT
from benday.base.errors import ToolchainError
from benday.ir.types import FLOAT32, FLOAT64

#: Neither lets float32 operands be rounded to TF32.
COMPUTE_32F, COMPUTE_64F = 68, 70
DESC_TRANSA, DESC_TRANSB = 3, 4
LAYOUT_BATCH_COUNT, LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
PREF_MAX_WORKSPACE_BYTES, PREF_REDUCTION_SCHEME_MASK, PREF_MIN_ALIGNMENT_A_BYTES = 1, 3, 5
#: Parts of a sum meet in the workspace, at full precision and in a fixed order.
REDUCTION_SCHEME_COMPUTE_TYPE = 2
STATUS_NOT_SUPPORTED = 15


class Heuristic(ctypes.Structure):
    """`cublasLtMatmulHeuristicResult_t`: the algorithm that the library has chosen."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int32),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int32 * 4),
    )


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(from_nvidia("pathfinder").load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (RuntimeError, OSError) as error:
        raise missing_extra(error) from error


def _call(name: str, *arguments: Any, may_refuse: bool = False) -> None:
    status = getattr(_library(), f"cublasLt{name}")(*arguments)
    if status and not (may_refuse and status == STATUS_NOT_SUPPORTED):
        raise ToolchainError(
            f"cuBLASLt answered {name} with status {status}. Free some of the card's memory, {OR_CPU}."
        )


class _Described:
    """A cuBLASLt handle or descriptor, which is destroyed when this is dropped."""

    def __init__(self, card: Card, kind: str, *arguments: Any) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        card.free_with(self, partial(_call, f"{kind}Destroy", self._as_parameter_))

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@cache
def _handle(card: Card) -> _Described:
    return _Described(card, "")


class Matmul:
    """D = A B + C, for matrices whose addresses are multiples of `alignments`. The card must be current.

    The `layouts` are those of A, B and D, and then that of C if anything is added.
    """

    def __init__(self, card: Card, layouts: Sequence[Layout], alignments: Sequence[int]) -> None:
        is_double = layouts[0].type_code == TYPE_CODES[FLOAT64]
        compute, scale = (COMPUTE_64F, FLOAT64) if is_double else (COMPUTE_32F, FLOAT32)
        self._handle, self._description = _handle(card), _Described(card, "MatmulDesc", compute, TYPE_CODES[scale])
        self._alpha, self._beta = map(ctypes.c_double if is_double else ctypes.c_float, (1, len(layouts) > 3))
        self._description.set(DESC_TRANSA, c_int32(layouts[0].is_transposed))
        self._description.set(DESC_TRANSB, c_int32(layouts[1].is_transposed))
        a, b, d, *added = (self._layout(card, layout) for layout in layouts)
        self._layouts = a, b, added[0] if added else d, d
        preference = _Described(card, "MatmulPreference")
        preference.set(PREF_MAX_WORKSPACE_BYTES, c_uint64(WORKSPACE_BYTES))
        preference.set(PREF_REDUCTION_SCHEME_MASK, c_uint32(REDUCTION_SCHEME_COMPUTE_TYPE))
        for attribute, alignment in enumerate(alignments, PREF_MIN_ALIGNMENT_A_BYTES):
            preference.set(attribute, c_uint32(alignment))
        self._chosen, count = Heuristic(), c_int32()
        results = 1, byref(self._chosen), byref(count)
        _call(
            "MatmulAlgoGetHeuristic",
            self._handle,
            self._description,
            *self._layouts,
            preference,
            *results,
            may_refuse=True,
        )
        self.is_supported = count.value > 0 and not self._chosen.state
        if not self.is_supported:
            card.library_refusals += 1
            warnings.warn(
                f"cuBLASLt has no algorithm for a product with a result of {layouts[2].columns} x {layouts[2].rows} on "
                "this card, so a slower kernel makes it. Please report this, with what `benday doctor` prints.",
                stacklevel=1,
            )

    @staticmethod
    def _layout(card: Card, layout: Layout) -> _Described:
        sizes = c_uint64(layout.rows), c_uint64(layout.columns), c_int64(layout.leading)
        described = _Described(card, "MatrixLayout", layout.type_code, *sizes)
        if layout.batch > 1:
            described.set(LAYOUT_BATCH_COUNT, c_int32(layout.batch))
            described.set(LAYOUT_STRIDED_BATCH_OFFSET, c_int64(layout.batch_stride))
        return described

    def enqueue(self, addresses: Sequence[int], stream: Any) -> None:
        (a, b, c, d, workspace), (of_a, of_b, of_c, of_d) = map(c_void_p, addresses), self._layouts
        matrices = byref(self._alpha), a, of_a, b, of_b, byref(self._beta), c, of_c, d, of_d
        rest = byref(self._chosen.algo), workspace, c_size_t(WORKSPACE_BYTES), c_void_p(int(stream))
        _call("Matmul", self._handle, self._description, *matrices, *rest)


def version() -> int:
    """Return the library's version, as in 130100 for 13.1.0."""
    return int(_library().cublasLtGetVersion())


def alignment_of(address: int) -> int:
    return min(address & -address, ALIGNMENT)


matmul_for = cache(Matmul)
