"""Which values share which buffer, and the order that sharing imposes on kernels.

Values come to share storage in two ways. A kernel may *overwrite* what it reads, so the other readers must run first.
Or a copy may become an *alias*, so its two sides are the same data, and whatever overwrites one overwrites both.
Every method that can refuse returns the reason, and `attempt` undoes what a refused request had done so far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from benday.base.sizes import round_up
from benday.ir.access import Access, Value
from benday.ir.nodes import Pointwise
from benday.ir.types import Shape, by_shape
from benday.planning.dependencies import Kernel, require_order, unlink

Refusal = str | None
Use = tuple[Kernel, Access]
OUT_OF_BOUNDS = {
    "state": "it is a weight",
    "frozen": "it is a weight",
    "constant": "it is a constant",
    "operand": "it is not the region's",
}


@dataclass(eq=False, slots=True)
class Buffer:
    """A run of bytes. Only those in the arena can move; `key` identifies the others to whoever owns them."""

    space: Literal["arena", "state", "frozen", "constant", "operand", "scratch"]
    size: int = 0
    key: Any = None
    values: list[Value] = field(default_factory=list)
    address: int = 0
    alignment: int = 1
    #: Of a region's operand: it lies in the arena, and all that is planned for the region runs.
    is_temporary: bool = False

    @property
    def padded_size(self) -> int:
        return round_up(self.size, self.alignment)


@dataclass(eq=False, slots=True)
class Home:
    """Where a value lies: element i of `layout`, in the value's own numbering, is element i of `place` in `buffer`."""

    buffer: Buffer
    layout: Access
    place: Access

    def locate(self, access: Access) -> Access | None:
        if self.layout is self.place:
            return access
        if self.layout.strides != self.place.strides:
            return access.moved(self.layout, self.place)
        shift = self.place.offset - self.layout.offset
        return Access(access.value, access.shape, access.strides, access.offset + shift) if shift else access


@dataclass(eq=False, slots=True)
class Contents:
    """Values that are the same data, and the kernels that read and that overwrite parts of it."""

    values: list[Value]
    readers: list[Use] = field(default_factory=list)
    overwriters: list[Use] = field(default_factory=list)


@by_shape
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """Return how many elements an access goes below and above its first element."""
    moves = [stride * (extent - 1) for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(0, move) for move in moves), sum(max(0, move) for move in moves)


def intersect(first: Access, second: Access) -> bool:
    """Return whether two accesses to one buffer have an element in common.

    The answer is exact, unless the problem is unusually hard.
    """

    def bounds(access: Access) -> tuple[int, int]:
        below, above = _reach(access.shape, access.strides)
        return access.offset + below, access.offset + above

    (first_low, first_high), (second_low, second_high) = bounds(first), bounds(second)
    if first_high < second_low or second_high < first_low:
        return False
    if first.is_packed and second.is_packed:
        return True
    try:
        return bool(np.shares_memory(_phantom(first), _phantom(second), max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _phantom(access: Access) -> Any:
    """Return an array of bytes with the access's addresses, for NumPy's overlap test. Nothing ever reads it."""
    moving = access.select(access.moving_axes)
    interface = {"version": 3, "typestr": "|u1", "shape": moving.shape, "strides": moving.strides}
    return np.asarray(
        type("Phantom", (), {"__array_interface__": {**interface, "data": (2**40 + moving.offset, True)}})()
    )


def _walk(access: Access) -> tuple[int, list[tuple[int, int, int]]]:
    return access.offset, [(axis, access.shape[axis], access.strides[axis]) for axis in access.moving_axes]


class Storage:
    """The buffer of each value and the kernels that use it, as in-placing and output aliasing change them."""

    def __init__(self, homes: dict[Value, Home], kernels: Iterable[Kernel]) -> None:
        self.homes = homes
        self.contents = {value: Contents([value]) for value in homes}
        self.writers: dict[Value, list[Use]] = {value: [] for value in homes}
        self.readers: dict[Value, list[Use]] = {value: [] for value in homes}
        self.in_place: set[Access] = set()  # the writes that have taken the place of a read
        self._undo: list[Callable[[], object]] = []
        for kernel in kernels:
            for read in kernel.reads:
                self.readers[read.value].append((kernel, read))
                self.contents[read.value].readers.append((kernel, read))
            for write in kernel.writes:
                self.writers[write.value].append((kernel, write))

    def buffer(self, access: Access) -> Buffer:
        return self.homes[access.value].buffer

    def physical(self, access: Access) -> Access:
        located = self.homes[access.value].locate(access)
        assert located is not None
        return located

    def coincide(self, first: Access, second: Access) -> bool:
        return self.buffer(first) is self.buffer(second) and _walk(self.physical(first)) == _walk(self.physical(second))

    def attempt(self, *steps: Callable[[], Refusal]) -> Refusal:
        """Take all of the steps, or none."""
        self._undo = []
        refusal = next(filter(None, (step() for step in steps)), None)
        while refusal and self._undo:
            self._undo.pop()()
        return refusal

    def _set(self, owner: object, name: str, value: object) -> None:
        self._undo.append(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def _extend(self, items: list[Any], more: Sequence[Any]) -> None:
        self._undo.append(partial(items.__delitem__, slice(len(items), None)))
        items += more

    def unite(self, first: Access, second: Access, anywhere: bool = False) -> Refusal:
        """Make two accesses over one domain reach the same addresses, by moving a buffer that one of them covers.

        Only `anywhere` may the other lie outside the arena.
        """
        if self.buffer(first) is self.buffer(second):
            return None if self.coincide(first, second) else "it already has another place in the same buffer"
        axes = first.moving_axes
        if first.value.dtype.itemsize != second.value.dtype.itemsize:
            return "the two have elements of different sizes"
        if axes != second.moving_axes or first.footprint != second.footprint:
            return "it is broadcast"
        sides = [(self.buffer(access), self.physical(access).select(axes)) for access in (second, first)]
        if not all(place.is_injective for _, place in sides):
            return "it is read more than once"
        if outside := next((buffer for buffer, _ in sides if buffer.space != "arena" and not anywhere), None):
            return OUT_OF_BOUNDS[outside.space]
        refusal = "each already has a home in a larger buffer"
        for (mover, source), (host, target) in sorted((sides, sides[::-1]), key=lambda pair: len(pair[0][0].values)):
            covers = source.is_packed and source.size * source.value.dtype.itemsize == mover.size
            if mover.space == "arena" and covers:
                if self._move(mover, source, host, target):
                    return None
                refusal = "a reader could not follow it there with strides"
        return refusal

    def _move(self, mover: Buffer, source: Access, host: Buffer, target: Access) -> bool:
        places = []
        for value in mover.values:
            home = self.homes[value]
            place = home.place.moved(source, target)
            if place is None:
                return False
            if place.strides != home.place.strides:
                trial = Home(host, home.layout, place)
                if not all(trial.locate(access) for _, access in (*self.readers[value], *self.writers[value])):
                    return False
            places.append((home, place))
        for home, place in places:
            self._set(home, "buffer", host)
            self._set(home, "place", place)
        self._extend(host.values, mover.values)
        self._set(mover, "values", [])
        return True

    def order(self, first: Kernel, second: Kernel) -> bool:
        if second in first.after:
            return True
        # The forward pass leads to the whole backward pass, so there is no need to search for that cycle.
        hopeless = second.is_forward and not first.is_forward and first.position > second.position
        if hopeless or not require_order(first, second):
            return False
        self._undo.append(partial(unlink, first, second))
        return True

    def let_read_first(self, readers: Iterable[Use], overwriter: Use) -> Refusal:
        """Order the readers of what a kernel is about to overwrite before it."""
        kernel, region = overwriter
        place = self.physical(region)
        for reader, access in readers:
            if (reader, access) == overwriter or not intersect(self.physical(access), place):
                continue
            if reader.kind == "return":
                return f"{access.value.name!r} is a requested output"
            if reader is kernel:
                is_pointwise = isinstance(kernel.nodes[0], Pointwise) and access.shape == region.shape
                if not (is_pointwise and self.coincide(access, region)):
                    return "the kernel also reads it in another order"
            elif not self.order(reader, kernel):
                return f"{reader.label} still needs it afterwards"
        return None

    def overwrite(self, kernel: Kernel, read: Access, write: Access, anywhere: bool = False) -> Refusal:
        if write in self.in_place:
            return "the result has already taken the place of another operand"
        contents, place = self.contents[read.value], self.physical(read)
        for other, region in contents.overwriters:
            if intersect(self.physical(region), place):
                return f"{other.label} already overwrites it"
        return (
            self.unite(read, write, anywhere)
            or self.let_read_first(contents.readers, (kernel, read))
            or self.record_overwrite(kernel, read, write)
        )

    def record_overwrite(self, kernel: Kernel, read: Access, write: Access) -> Refusal:
        self._extend(self.contents[read.value].overwriters, [(kernel, read)])
        self.in_place.add(write)
        self._undo.append(partial(self.in_place.remove, write))
        return None

    def alias(self, copy: Kernel, anywhere: bool = False) -> Refusal:
        (read,), (write,) = copy.reads, copy.writes
        if refusal := self.unite(read, write, anywhere):
            return refusal
        small, large = sorted((self.contents[read.value], self.contents[write.value]), key=lambda c: len(c.values))
        if small is not large:
            for readers, overwriters in ((small.readers, large.overwriters), (large.readers, small.overwriters)):
                for overwriter in overwriters:
                    if refusal := self.let_read_first(readers, overwriter):
                        return refusal
            for _, ours in small.overwriters:
                for other, theirs in large.overwriters:
                    if intersect(self.physical(ours), self.physical(theirs)):
                        return f"{other.label} already overwrites it"
            for value in small.values:
                self._undo.append(partial(self.contents.__setitem__, value, small))
                self.contents[value] = large
            for name in ("values", "readers", "overwriters"):
                self._extend(getattr(large, name), getattr(small, name))
        self._set(copy, "kind", "alias")
        return None
