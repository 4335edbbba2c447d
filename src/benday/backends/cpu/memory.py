"""The host's memory."""

from collections.abc import Sequence

import numpy as np

from benday.backends.device import Allocation
from benday.backends.executable import Place
from benday.base.errors import MemoryLimitError
from benday.base.platforms import advise, anonymous_memory
from benday.base.sizes import format_bytes
from benday.ir.types import UINT8, Array

HUGE_PAGE = 1 << 21


def allocate(size: int) -> Array:
    """Return zeroed bytes straight from the system, which cost nothing until touched and go back when dropped."""
    try:
        block = anonymous_memory(max(size, 1))
    except OSError as error:
        raise MemoryLimitError(
            f"The system refused {format_bytes(size)} of memory ({error.strerror}). Use smaller batches, give a "
            "memory limit so that activations are recomputed, or raise the process's limit.",
            size,
        ) from error
    if size >= HUGE_PAGE:
        advise(block, "MADV_HUGEPAGE")
    return np.frombuffer(block, UINT8)


def owned_copy(view: Array) -> Array:
    """Return a copy of `view`, in memory straight from the system if it is large.

    glibc would keep a dropped copy of up to 32 MiB resident, beside an arena that has no use for it.
    """
    if view.nbytes < 4 * HUGE_PAGE:
        return view.copy()
    copy = allocate(view.nbytes).view(view.dtype).reshape(view.shape)
    copy[...] = view
    return copy


class HostMemory:
    """An allocation in the process's own memory."""

    def __init__(self, block: Array) -> None:
        """`block` is a contiguous array of bytes."""
        self.block, self.size = block, block.size
        self.address: int = block.ctypes.data
        self._views: tuple[object, list[Array]] = None, []

    def view(self, place: Place) -> Array:
        return place.view(self.block)

    def views(self, places: Sequence[Place]) -> list[Array]:
        """Return a view of each place. Those of the last list are cached, since most steps are like the one before."""
        if self._views[0] is not places:
            self._views = places, list(map(self.view, places))
        return self._views[1]


def on_host(memory: Allocation) -> HostMemory:
    assert isinstance(memory, HostMemory)
    return memory
