"""What `tensor[...]` means: integers, slices, None, the ellipsis and tensors of indices, as in PyTorch."""

from numbers import Integral
from typing import Any

from benday.ir.types import BOOL, require
from benday.nn.operations.indexing import WrapIndices
from benday.nn.operations.shapes import Slice
from benday.nn.operations.sizes import Size, SymbolicSize, as_size, is_same, is_surely_at_least, larger, smaller
from benday.nn.tensor import Tensor, apply, as_tensor
from benday.nn.value import checking


def subscript(x: Tensor, index: Any) -> Tensor:
    with checking("indexing", x):
        by_axis: dict[int, Tensor] = {}
        axis = 0
        for entry in _without_ellipsis(index if isinstance(index, tuple) else (index,), x.ndim):
            if isinstance(entry, Integral | SymbolicSize):
                position = as_size(entry)  # type: ignore[arg-type]
                size = x.shape[axis]
                is_inside = not isinstance(size, int) or not isinstance(position, int) or -size <= position < size
                require(is_inside, f"the index {position} is out of range for an axis of {size}")
                x = x.select(axis, position + size if _is_negative(position) else position)
                continue
            if entry is None:
                x = x.unsqueeze(axis)
            elif isinstance(entry, slice):
                x = _sliced(x, axis, entry)
            else:
                by_axis[axis] = as_tensor(entry)
                require(by_axis[axis].dtype != BOOL, "a mask would make the shape depend on data. Use masked_fill")
            axis += 1
    return _gathered(x, by_axis) if by_axis else x


def _without_ellipsis(entries: tuple[Any, ...], rank: int) -> list[Any]:
    indexed = sum(entry is not None and entry is not ... for entry in entries)
    require(indexed <= rank, f"there are {indexed} indices for {rank} axes")
    require(sum(entry is ... for entry in entries) <= 1, "only one ellipsis is allowed")
    spelled: list[Any] = []
    for entry in entries:
        spelled += [slice(None)] * (rank - indexed) if entry is ... else [entry]
    return spelled


def _is_negative(position: Size) -> bool:
    return not is_surely_at_least(position, 0) and position < 0


def _sliced(x: Tensor, axis: int, bounds: slice) -> Tensor:
    size, step = x.shape[axis], 1 if bounds.step is None else int(as_size(bounds.step))
    require(step > 0, "a slice's step must be positive. Use flip to reverse an axis")

    def clipped(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        bound = as_size(bound)
        return larger(size + bound, 0) if _is_negative(bound) else smaller(bound, size)

    start = clipped(bounds.start, 0)
    count = larger((clipped(bounds.stop, size) - start + step - 1) // step, 0)
    return x if is_same(count, size) else apply(Slice(axis, start, count, step), x)


def _gathered(x: Tensor, by_axis: dict[int, Tensor]) -> Tensor:
    """The axes of the indices take the place of the indexed ones if those are neighbours, and else come first."""
    axes = list(by_axis)
    if len(axes) == 1:
        return x.index_select(axes[0], by_axis[axes[0]])
    flat_index = apply(WrapIndices(x.shape[axes[0]]), by_axis[axes[0]])
    for axis in axes[1:]:
        flat_index = flat_index * x.shape[axis] + apply(WrapIndices(x.shape[axis]), by_axis[axis])
    first = axes[0]
    if axes[-1] - first >= len(axes):
        x, first = x.permute(*axes, *(axis for axis in range(x.ndim) if axis not in by_axis)), 0
    return x.flatten(first, first + len(axes) - 1).index_select(first, flat_index)
