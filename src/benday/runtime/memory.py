"""The two blocks of memory that a trainer owns: its state, and the arena that all of its plans share."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from benday.ir.types import UINT8, Array, DType, Shape, Type
from benday.loops.access import dense_strides
from benday.loops.writer import ALIGNMENT, round_up
from benday.planning.schedule import Operand
from benday.training.recipe import SlotKey

HUGE_PAGE = 1 << 21


def allocate(size: int) -> Array:
    """Zeroed bytes straight from the system, so that they cost nothing until touched and go back when dropped."""
    block = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # only a hint
            block.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(block, UINT8)


def owned_copy(view: Array) -> Array:
    """glibc would keep a dropped copy of up to 32 MiB resident, beside an arena that has no use for it."""
    if view.nbytes < 4 * HUGE_PAGE:
        return view.copy()
    copy = allocate(view.nbytes).view(view.dtype).reshape(view.shape)
    copy[...] = view
    return copy


def view_of(block: Array, byte_offset: int, dtype: DType, shape: Shape, strides: Sequence[int]) -> Array:
    return np.ndarray(shape, dtype, block.data, byte_offset, tuple(stride * dtype.itemsize for stride in strides))


@dataclass(frozen=True, slots=True)
class Slot:
    """One tensor of the state."""

    type: Type
    order: tuple[int, ...]  # its axes in memory, outermost first
    address: int

    @property
    def size(self) -> int:
        return math.prod(self.type.shape) * self.type.dtype.itemsize


class State:
    def __init__(self, tensors: Iterable[tuple[SlotKey, Type, Sequence[int]]]) -> None:
        self.slots: dict[SlotKey, Slot] = {}
        self.size = 0
        for key, type, order in tensors:
            self.slots[key] = Slot(type, tuple(order), self.size)
            self.size += round_up(self.slots[key].size, ALIGNMENT)
        self.block = allocate(self.size)
        self.address: int = self.block.ctypes.data

    def __getitem__(self, key: SlotKey) -> Array:
        """A view, in the tensor's own shape."""
        slot = self.slots[key]
        shape, dtype = slot.type
        return view_of(self.block, slot.address, dtype, shape, dense_strides(shape, slot.order))


class Arena:
    """It grows to the largest plan that has run. Nothing in it outlives a step."""

    def __init__(self) -> None:
        self.resize(0)

    def resize(self, size: int) -> None:
        self.block = allocate(size)
        self.address: int = self.block.ctypes.data
        self._views: tuple[object, list[Array | None]] = None, []

    def reserve(self, size: int) -> Array:
        if self.block.size < size:
            self.resize(size)
        return self.block

    def views(self, operands: Sequence[Operand | None]) -> list[Array | None]:
        """Those of the last list are kept, since most steps are like the one before."""
        if self._views[0] is not operands:
            self._views = operands, [self._view(each) if each else None for each in operands]
        return self._views[1]

    def _view(self, operand: Operand) -> Array:
        place = operand.physical
        return view_of(self.block, operand.byte_offset, place.value.dtype, place.shape, place.strides)
