"""Values and the strided accesses through which kernels see them. Offsets and strides count elements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from benday.ir.types import DType, Shape, by_shape


@dataclass(eq=False, slots=True)
class Value:
    """A run of elements that is written once. Only a "memory" value has storage; the others cost nothing to read."""

    name: str
    dtype: DType
    kind: Literal["memory", "literal", "index"] = "memory"  # element i of an "index" is i
    literal: Any = None


class Access(NamedTuple):
    """A strided view of a value.

    Element (i, j, ...) is element `offset + i * strides[0] + j * strides[1] + ...` of the value.
    """

    value: Value
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(value: Value, shape: Shape, order: Sequence[int] | None = None) -> Access:
        """Return an access with no gaps. `order` lists the axes from the outermost in memory to the innermost."""
        return Access(value, shape, _dense_strides(shape, None if order is None else tuple(order)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_memory(self) -> bool:
        return self.value.kind == "memory"

    @property
    def moving_axes(self) -> Sequence[int]:
        """The axes along which the address changes."""
        return _geometry(self.shape, self.strides).moving_axes

    @property
    def footprint(self) -> int:
        """How many elements it touches, counting a broadcast one once."""
        return _geometry(self.shape, self.strides).footprint

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Those that do not move keep their place."""
        return list(_geometry(self.shape, self.strides).order)

    @property
    def is_packed(self) -> bool:
        """Whether its moving axes step through a run of elements forwards, once each and with no gaps."""
        return _geometry(self.shape, self.strides).is_packed

    @property
    def is_injective(self) -> bool:
        """Whether it surely reaches no element twice."""
        return _geometry(self.shape, self.strides).is_injective

    @property
    def repeated_axes(self) -> frozenset[int]:
        """The axes, longer than one, along which the address stays the same."""
        return _geometry(self.shape, self.strides).repeated_axes

    def select(self, axes: Iterable[int]) -> Access:
        """Return the access with only `axes`, in that order."""
        axes = list(axes)
        shape, strides = tuple(map(self.shape.__getitem__, axes)), tuple(map(self.strides.__getitem__, axes))
        return Access(self.value, shape, strides, self.offset)

    def arrange(self, shape: Shape, axes: Sequence[int | None]) -> Access:
        """Return an access of `shape` whose axis i walks this one's `axes[i]`.

        The axis repeats if that is None or of length one.
        """
        strides = tuple(0 if axis is None or self.shape[axis] == 1 else self.strides[axis] for axis in axes)
        return Access(self.value, shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> Access:
        strides = _broadcast_strides(self.shape, self.strides, len(shape))
        if shape == self.shape and strides == self.strides:
            return self
        return Access(self.value, shape, strides, self.offset)

    def slice(self, starts: Sequence[int], steps: Sequence[int], shape: Shape) -> Access:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(step * stride for step, stride in zip(steps, self.strides, strict=True))
        return Access(self.value, shape, strides, offset)

    def reshape(self, shape: Shape) -> Access | None:
        """Return the same elements in row-major order under another shape, or None if strides cannot express that."""
        if not self.size:
            return Access(self.value, shape, (0,) * len(shape), self.offset)
        extents, (strides,) = collapse(self.shape, [self.strides])
        runs = list(zip(extents, strides, strict=True))
        left, stride, result = 1, 0, []
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, stride = runs.pop()
            if left % extent:
                return None
            result.append(stride if extent > 1 else 0)
            left, stride = left // extent, stride * extent
        return Access(self.value, shape, tuple(reversed(result)), self.offset)

    def moved(self, source: Access, target: Access) -> Access | None:
        """Return this access once the elements of `source`, a packed access from zero, have moved to `target`.

        Return None if strides cannot express it, as when one axis here runs across a gap in the target.
        """
        found = _moved(self[1:], source[1:3], target[1:3])
        return found and Access(self.value, self.shape, found[0], target.offset + found[1])


@by_shape
def _moved(
    own: tuple[Shape, Shape, int], source: tuple[Shape, Shape], target: tuple[Shape, Shape]
) -> tuple[Shape, int] | None:
    """Return the strides and the offset for `Access.moved`, from each access's shape and strides and its own offset."""
    shape, own_strides, offset = own
    order = [axis for axis in _geometry(*source).order if source[0][axis] > 1]
    old_shape, *walks = ([numbers[axis] for axis in order] for numbers in (*source, target[1]))
    extents, (old_strides, new_strides) = collapse(old_shape, walks)

    def digits(distance: int) -> list[int]:
        found = []
        for stride in old_strides:
            digit, distance = divmod(distance, stride)
            found.append(digit)
        return found

    def address(coordinates: list[int]) -> int:
        return sum(coordinate * stride for coordinate, stride in zip(coordinates, new_strides, strict=True))

    first = digits(offset)
    least, most, strides = list(first), list(first), []
    for extent, stride in zip(shape, own_strides, strict=True):
        step = digits(abs(stride) if extent > 1 else 0)
        bound, sign = (most, 1) if stride > 0 else (least, -1)
        for position, digit in enumerate(step):
            bound[position] += sign * digit * (extent - 1)
        strides.append(sign * address(step))
    if any(low < 0 or high >= extent for low, high, extent in zip(least, most, extents, strict=True)):
        return None
    return tuple(strides), address(first)


class _Geometry(NamedTuple):
    moving_axes: Shape
    footprint: int
    order: Shape
    is_packed: bool
    is_injective: bool
    repeated_axes: frozenset[int]


@by_shape
def _geometry(shape: Shape, strides: Shape) -> _Geometry:
    moving = tuple(axis for axis, extent in enumerate(shape) if extent > 1 and strides[axis])
    outermost_first = sorted(moving, key=lambda axis: -abs(strides[axis]))
    packed = dense_strides(shape, outermost_first)
    by_stride = iter(outermost_first)
    return _Geometry(
        moving,
        math.prod(shape[axis] for axis in moving) if math.prod(shape) else 0,
        tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape))),
        all(strides[axis] == packed[axis] for axis in moving),
        _is_injective(shape, strides),
        frozenset(axis for axis, extent in enumerate(shape) if extent > 1 and not strides[axis]),
    )


def _is_injective(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return False
        reach += stride * (extent - 1)
    return True


@by_shape
def _broadcast_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    own = (0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))
    return (*(0,) * (rank - len(shape)), *own)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride if shape[axis] > 1 else 0
        stride *= shape[axis]
    return tuple(strides)


_dense_strides = by_shape(dense_strides)


def collapse(shape: Sequence[int], all_strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Drop axes of length one, and join neighbours that every list of strides walks as one run."""
    extents: list[int] = []
    joined: list[list[int]] = [[] for _ in all_strides]
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        if extents and all(new[-1] == old[axis] * extent for new, old in zip(joined, all_strides, strict=True)):
            extents[-1] *= extent
            for new, old in zip(joined, all_strides, strict=True):
                new[-1] = old[axis]
        else:
            extents.append(extent)
            for new, old in zip(joined, all_strides, strict=True):
                new.append(old[axis])
    return extents, joined
