"""Element types and static shapes."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
# Sets, since comparing two types that differ is slow.
_FLOAT_SET, _HALF_FLOAT_SET = frozenset(FLOATS), frozenset((FLOAT16, BFLOAT16))
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
SUPPORTED = (BOOL, *INTEGERS, *FLOATS)
MAXIMUM_RANK = 32  # some of NumPy's functions refuse more
#: For pure functions of shapes and strides. A model has few distinct ones, and the passes meet each thousands of times.
by_shape = lru_cache(maxsize=4096)


class Type(NamedTuple):
    """The static shape and the element type of a tensor."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class RuleError(Exception):
    """An op's operands break its rule. The caller adds which node it was."""


def is_float(dtype: DType) -> bool:
    return dtype in _FLOAT_SET


def widened(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in _HALF_FLOAT_SET else dtype


def lowest(dtype: DType) -> float:
    return -np.inf if is_float(dtype) else 0 if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    return np.inf if is_float(dtype) else 1 if dtype == BOOL else np.iinfo(dtype).max


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuleError(message)


@by_shape
def check_shape(shape: Shape) -> None:
    if len(shape) > MAXIMUM_RANK:
        raise RuleError(f"it has {len(shape)} axes, and the limit is {MAXIMUM_RANK}")
    if min(shape, default=0) < 0:
        raise RuleError(f"shape {list(shape)} has a negative extent")
    if math.prod(filter(None, shape)) >= 2**53:
        raise RuleError(f"shape {list(shape)} is larger than any memory")


@by_shape
def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise RuleError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def without_repeats(array: Array) -> Array:
    """Return a broadcast array with each repeated axis cut back to length one."""
    return array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]
