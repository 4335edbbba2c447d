"""The geometry that convolution and pooling share. Both become products or reductions over a view of windows."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benday.ir.graph import Tensor
from benday.ir.types import Shape, require
from benday.ops.compose import as_ranges, full, move_axis, pad, take

MOST_PHASES = 4096  # each is a kernel

Arrangement = Callable[[Tensor], Tensor]


def channels_last(x: Tensor) -> Tensor:
    """Return [batch, channels, *space] with the same shape, but each position's channels side by side in memory."""
    return move_axis(move_axis(x, 1, -1).apply("RowMajor"), -1, 1) if x.size else x


@dataclass(frozen=True, slots=True)
class Sliding:
    """Windows over the last axes of a tensor. Tap k of window p reads element `p * stride + k * dilation - before`."""

    space: Shape  # the extents of those axes
    positions: Shape  # how many windows there are along each
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def is_identity(self) -> bool:
        """Whether each window is the one element at its own position."""
        return {*self.kernel, *self.strides} == {1} and not any(self.before)

    def windows(self, x: Tensor, fill: float = 0, arranged: Arrangement = lambda x: x) -> Tensor:
        """View [..., *space] as [..., *positions, *kernel], with `fill` where a tap falls outside."""
        widths = {}
        for axis in range(self.rank):
            reach = (self.positions[axis] - 1) * self.strides[axis] + (self.kernel[axis] - 1) * self.dilations[axis] + 1
            widths[x.rank - self.rank + axis] = (self.before[axis], reach - self.before[axis] - self.space[axis])
        return _windows(arranged(pad(x, widths, fill)), self.positions, self.kernel, self.strides, self.dilations)

    def _phases(self, axis: int) -> Iterator[tuple[range, range, int]]:
        """Yield each phase along `axis`, which is a set of elements that the same taps reach.

        It is given by their positions, those taps from the last, and the first one's window.
        """
        stride, dilation = self.strides[axis], self.dilations[axis]
        for start in range(min(stride, self.space[axis])):
            shifted = start + self.before[axis]
            period = stride // math.gcd(stride, dilation)
            last = (
                tap for tap in range(self.kernel[axis])[: -period - 1 : -1] if not (shifted - tap * dilation) % stride
            )
            chosen = range(next(last, -1), -1, -period)
            yield range(start, self.space[axis], stride), chosen, (shifted - chosen.start * dilation) // stride

    def spread(self, model: Tensor, combine: "Callable[[Phase], Tensor]") -> Tensor:
        """Return the transpose of `windows`: a tensor like `model` whose elements combine the windows that hold them.

        Elements a stride apart are reached by the same taps, so each such phase is itself a sliding window, with
        stride one, over the windows. That turns a scatter into a gather, which needs no zero fill and no atomics.
        """
        leading = model.shape[: -self.rank]
        shape = (*leading, *self.space)
        count = math.prod(map(min, self.strides, self.space))
        require(count <= MOST_PHASES, f"its strides make {count:,} phases, and the limit is {MOST_PHASES:,}")
        phases = list(itertools.product(*map(self._phases, range(self.rank))))
        steps = [
            [
                (first, first + len(places) - 1 + self._reach(axis, taps))
                for places, taps, first in self._phases(axis)
                if taps
            ]
            for axis in range(self.rank)
        ]
        margins = [
            (max([0, *(-first for first, _ in step)]), max([0, *(last + 1 - count for _, last in step)]))
            for step, count in zip(steps, self.positions, strict=True)
        ]
        padded: dict[Tensor, Tensor] = {}
        parts, regions = [], []
        for phase in phases:
            places, taps, firsts = zip(*phase, strict=True)
            if all(taps):
                parts.append(combine(Phase(self, places, taps, firsts, margins, padded)))
            else:
                parts.append(full(model.graph, (*leading, *map(len, places)), 0, model.dtype))
            regions.append(as_ranges(shape, dict(enumerate(places, len(leading)))))
        if len(parts) == 1 or not model.size:
            return parts[0] if model.size else full(model.graph, shape, 0, model.dtype)
        return model.graph.emit("Assemble", *parts, shape=shape, regions=tuple(regions))

    def window_step(self, axis: int, taps: range) -> int:
        """Return how many windows apart neighbouring taps of a phase reach an element."""
        return -taps.step * self.dilations[axis] // self.strides[axis] if len(taps) > 1 else 1

    def _reach(self, axis: int, taps: range) -> int:
        return (len(taps) - 1) * self.window_step(axis, taps)


@dataclass(frozen=True, slots=True)
class Phase:
    """The elements, a stride apart, that the same taps of a sliding window reach. See `Sliding.spread`."""

    sliding: Sliding
    places: tuple[range, ...]
    taps: tuple[range, ...]
    firsts: Shape
    margins: list[tuple[int, int]]
    padded: dict[Tensor, Tensor]  # shared by the phases, so that each tensor is padded once

    def windows(self, y: Tensor, arranged: Arrangement = lambda y: y) -> Tensor:
        """View [..., *positions] as [..., *places, *taps].

        Each entry is the window in which that tap reaches that element, or else zero.
        """
        lead = y.rank - self.sliding.rank
        if y not in self.padded:
            self.padded[y] = arranged(pad(y, dict(enumerate(self.margins, lead))))
        whole = self.padded[y]
        starts = [first + before for first, (before, _) in zip(self.firsts, self.margins, strict=True)]
        rest = take(whole, {axis: range(start, whole.shape[axis]) for axis, start in enumerate(starts, lead)})
        steps = tuple(self.sliding.window_step(axis, taps) for axis, taps in enumerate(self.taps))
        return _windows(rest, tuple(map(len, self.places)), tuple(map(len, self.taps)), (1,) * len(steps), steps)

    def select(self, by_tap: Tensor) -> Tensor:
        """Slice [..., *kernel] to [..., *taps], keeping the taps of this phase."""
        return take(by_tap, dict(enumerate(self.taps, by_tap.rank - self.sliding.rank)))


def _windows(x: Tensor, positions: Shape, kernel: Shape, strides: Shape, dilations: Shape) -> Tensor:
    return x.apply("Windows", positions=positions, kernel=kernel, strides=strides, dilations=dilations)
