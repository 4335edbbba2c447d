"""A card's memory, and the page-locked memory through which batches and results pass."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from benday.backends.cuda.driver import Card
from benday.backends.device import Allocation
from benday.backends.executable import Place
from benday.base.sizes import round_up
from benday.ir.types import UINT8, Array

#: Copying so many bytes more takes less time than another copy would.
SMALL_GAP = 4096


class CardMemory:
    """An allocation in a GPU's memory, which is freed when this is dropped."""

    def __init__(self, card: Card, size: int) -> None:
        self.size, self.address = size, card.allocate("cuMemAlloc", size) if size else 0
        if size:
            card.free_with(self, partial(card.call, "cuMemFree", self.address))


def on_card(memory: Allocation) -> CardMemory:
    assert isinstance(memory, CardMemory)
    return memory


def page_locked(card: Card, size: int) -> Array:
    """Return page-locked host bytes, which are freed once no view of them is left."""
    address = card.allocate("cuMemHostAlloc", size, 0)
    owner = (ctypes.c_char * size).from_address(address)
    card.free_with(owner, partial(card.call, "cuMemFreeHost", address))
    return np.frombuffer(owner, UINT8)  # type: ignore[call-overload,no-any-return]


class Queue:
    """A CUDA stream, whose work happens in order and after its call has returned. The card must be current."""

    def __init__(self, card: Card) -> None:
        self._call = card.call
        self.handle: Any = card.call("cuStreamCreate", card.driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        card.free_with(self, partial(card.call, "cuStreamDestroy", self.handle))

    def copy(self, direction: str, target: int, source: int, size: int) -> None:
        if size:
            self._call(f"cuMemcpy{direction}Async", target, source, size, self.handle)

    def clear(self, address: int, size: int) -> None:
        if size:
            self._call("cuMemsetD8Async", address, 0, size, self.handle)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.handle)

    def copy_now(self, direction: str, target: int, source: int, size: int) -> None:
        try:
            self.copy(direction, target, source, size)
        finally:
            self.wait()


class Mirror:
    """Some places of an arena, laid out in a smaller block. Those that interleave or nearly touch move in one copy."""

    def __init__(self, places: Sequence[Place]) -> None:
        spans: list[range] = []
        for span in sorted((place.span for place in places if place.size), key=lambda span: span.start):
            if spans and span.start <= spans[-1].stop + SMALL_GAP:
                span = range(spans[-1].start, max(span.stop, spans.pop().stop))
            spans.append(span)
        #: For each copy, where it starts in the arena and in the block, and its size.
        self.pieces, self.size = list[tuple[int, int, int]](), 0
        for span in spans:
            self.pieces.append((span.start, self.size + span.start % 16, len(span)))  # aligned as in the arena
            self.size = round_up(self.pieces[-1][1] + len(span), 16)
        self._places = places

    def views(self, block: Array) -> list[Array]:
        def shift(place: Place) -> int:
            return next((there - here for there, here, size in self.pieces if 0 <= place.offset - there < size), 0)

        return [place.view(block, shift(place)) for place in self._places]
