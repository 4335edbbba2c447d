"""Shorthand for building graphs. A helper that would change nothing emits nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benday.ir.graph import FOLDING_LIMIT, Graph, Tensor, TensorLike
from benday.ir.types import INT64, DType, Shape, widened


def full(graph: Graph, shape: Shape, value: float, dtype: DType) -> Tensor:
    return expand(graph.constant(value, dtype), shape)


def zeros_like(x: Tensor) -> Tensor:
    return full(x.graph, x.shape, 0, x.dtype)


def iota(graph: Graph, shape: Shape, axis: int | None = None, dtype: DType = INT64) -> Tensor:
    """Return each element's position along `axis`, shaped to broadcast against `shape`.

    With no axis, return its flat position.
    """
    if axis is not None:
        shape = tuple(extent if position == axis % len(shape) else 1 for position, extent in enumerate(shape))
    return graph.emit("Iota", shape=shape, dtype=dtype)


def arange(graph: Graph, count: int, dtype: DType = INT64) -> Tensor:
    """Return 0 to `count` - 1 like `iota`, but as a constant when it is short, so that what is built on it folds."""
    return graph.constant(np.arange(count), dtype) if count <= FOLDING_LIMIT else iota(graph, (count,), dtype=dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.apply("Cast", to=dtype)


def widen(x: Tensor) -> Tensor:
    return cast(x, widened(x.dtype))


def where(condition: Tensor, yes: TensorLike, no: TensorLike) -> Tensor:
    model = yes if isinstance(yes, Tensor) else no
    assert isinstance(model, Tensor)
    return condition.apply("Where", model.like(yes), model.like(no))


def reshape(x: Tensor, shape: Iterable[int]) -> Tensor:
    shape = tuple(shape)
    return x if shape == x.shape else x.apply("Reshape", shape=shape)


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axis: int) -> Tensor:
    axis %= x.rank
    return reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :]))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a vector to broadcast along `axis` of a tensor of `rank`."""
    return reshape(x, (x.size if position == axis else 1 for position in range(rank)))


def transpose(x: Tensor, permutation: Iterable[int]) -> Tensor:
    permutation = tuple(permutation)
    return x if permutation == tuple(range(x.rank)) else x.apply("Transpose", perm=permutation)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    permutation = list(range(x.rank))
    permutation.insert(destination % x.rank, permutation.pop(source))
    return transpose(x, permutation)


def expand(x: Tensor, shape: Iterable[int]) -> Tensor:
    shape = tuple(shape)
    return x if shape == x.shape else x.apply("Expand", shape=shape)


def as_ranges(shape: Shape, chosen: Mapping[int, range]) -> tuple[range, ...]:
    return tuple(chosen.get(axis, range(extent)) for axis, extent in enumerate(shape))


def take(x: Tensor, chosen: Mapping[int, range]) -> Tensor:
    """Slice `x` to the `chosen` range of positions on each of those axes."""
    ranges = as_ranges(x.shape, chosen)
    return x if ranges == as_ranges(x.shape, {}) else x.apply("Slice", ranges=ranges)


def flip(x: Tensor, axes: Iterable[int]) -> Tensor:
    return take(x, {axis: range(x.shape[axis] - 1, -1, -1) for axis in axes})


def pick(x: Tensor, axis: int, position: int) -> Tensor:
    return squeeze(take(x, {axis: range(position, position + 1)}), axis)


def split(x: Tensor, axis: int, sizes: Iterable[int]) -> list[Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(take(x, {axis: range(start, start + size)}))
        start += size
    return parts


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else parts[0].apply("Concat", *parts[1:], axis=axis)


def pad(x: Tensor, widths: Mapping[int, tuple[int, int]], value: float = 0) -> Tensor:
    """Pad with `value` before and after each axis in `widths`. A negative width crops."""
    kept = {axis: range(max(0, -first), x.shape[axis] - max(0, -last)) for axis, (first, last) in widths.items()}
    shape = tuple(extent + sum(widths.get(axis, (0, 0))) for axis, extent in enumerate(x.shape))
    if not all(kept.values()):
        return full(x.graph, shape, value, x.dtype)
    x = take(x, kept)
    placed = {axis: range(max(0, first), shape[axis] - max(0, last)) for axis, (first, last) in widths.items()}
    return x if shape == x.shape else x.apply("Pad", shape=shape, ranges=as_ranges(shape, placed), value=value)


def reduce(type: str, x: Tensor, axes: Iterable[int] | None = None, keepdims: bool = True) -> Tensor:
    axes = tuple(sorted({axis % x.rank for axis in (range(x.rank) if axes is None else axes)}))
    return x.apply(type, axes=axes, keepdims=keepdims) if axes else x


def total(x: Tensor, axes: Iterable[int] | None = None, keepdims: bool = True) -> Tensor:
    return reduce("ReduceSum", x, axes, keepdims)


def mean(x: Tensor, axes: Iterable[int] | None = None, keepdims: bool = True) -> Tensor:
    return reduce("ReduceMean", x, axes, keepdims)


def sum_to(gradient: Tensor, shape: Shape) -> Tensor:
    """Undo the broadcasting of a tensor of `shape`."""
    padded = (1,) * (gradient.rank - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(padded) if extent != gradient.shape[axis]]
    return reshape(total(gradient, axes), shape)


def extent_of(x: Tensor, axes: Iterable[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def einsum(equation: tuple[Iterable[int], Iterable[int], Iterable[int]], left: Tensor, right: Tensor) -> Tensor:
    """Emit the product of two tensors. `equation` labels the axes of each and of the result."""
    return left.apply("Einsum", right, labels=tuple(map(tuple, equation)))
