"""What all of one model's executables share on a card. Models in other threads have lanes of their own."""

import numpy as np

from benday.backends.cuda.driver import Card
from benday.backends.cuda.memory import CardMemory, Queue, page_locked
from benday.ir.types import UINT8, Array


class Lane:
    """One model's two CUDA streams and its page-locked staging buffer."""

    def __init__(self, card: Card, threads: int) -> None:
        self.card, self.threads = card, threads
        #: The second brings the next batch during a step.
        self.main, self.ahead = Queue(card), Queue(card)
        self._staging: Array = np.empty(0, UINT8)

    def staging(self, size: int) -> Array:
        """Return the page-locked buffer, which grows to the largest size that has been asked for."""
        if self._staging.size < size:
            self._staging = page_locked(self.card, size)
        return self._staging

    def copy_of(self, array: Array) -> CardMemory:
        array = np.ascontiguousarray(array)
        with self.card.current():
            memory = CardMemory(self.card, array.nbytes)
            self.main.copy_now("HtoD", memory.address, array.ctypes.data, array.nbytes)
        return memory
