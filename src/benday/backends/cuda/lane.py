"""What all of one model's executables share on a card. Models in other threads have lanes of their own."""

import numpy as np

from benday.backends.cuda.driver import Card
from benday.backends.cuda.memory import CardMemory, Queue, page_locked
from benday.backends.cuda.weights import CardWeights, Copy
from benday.backends.store import WeightStore
from benday.ir.types import UINT8, Array


class Lane:
    """One model's two CUDA streams, its page-locked staging buffer, and its frozen weights on the card."""

    def __init__(self, card: Card, threads: int) -> None:
        self.card, self.threads = card, threads
        #: The second brings the next batch, or the next weights, during a step.
        self.main, self.ahead = Queue(card), Queue(card)
        self._staging: Array = np.empty(0, UINT8)
        self.weights = CardWeights(card, self.main)
        #: Where streamed weights pass through, and their bytes on the host with the weight that those were made from.
        self.region = CardMemory(card, 0)
        self._streamed: dict[Copy, tuple[Array, Array]] = {}

    def grow_region(self, size: int) -> None:
        if self.region.size < size:
            self.region = CardMemory(self.card, 0)  # the card may have no room for both
            self.region = self.weights.allocate(size)

    def streamed_content(self, copy: Copy, store: WeightStore) -> Array:
        """Return the bytes of a streamed weight. One that must be rounded is kept so on the host."""
        if copy not in self._streamed or self._streamed[copy][0] is not store.borrow(copy.name):
            self._streamed[copy] = store.borrow(copy.name), copy.content(store)
        return self._streamed[copy][1]

    def staging(self, size: int) -> Array:
        """Return the page-locked buffer, which grows to the largest size that has been asked for."""
        if self._staging.size < size:
            self._staging = page_locked(self.card, size)
        return self._staging

    def copy_of(self, array: Array) -> CardMemory:
        array = np.ascontiguousarray(array)
        with self.card.current():
            memory = self.weights.allocate(array.nbytes)
            self.main.copy_now("HtoD", memory.address, array.ctypes.data, array.nbytes)
        return memory
