"""Sends a step's vectors in the background, by MPI's non-blocking collectives.

Most MPI libraries move data only while they are called, so one thread keeps calling. It takes the collectives one
at a time, in the order in which they were started.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from benday.ir.types import UINT8, Array

#: MPI counts in 32 bits and keeps temporary copies of what it reduces, so long vectors go in chunks.
ELEMENTS_PER_MESSAGE = 1 << 22
#: From here on a sum goes in two collectives. MPICH's one takes over twice as long unless the ranks are a power of two.
LONG_BYTES = 1 << 17
#: Until a result is needed, the cores belong to the kernels.
SECONDS_BETWEEN_CALLS = 0.0005


def stretches(length: int, ranks: int = 1) -> Iterator[slice]:
    """Yield the slices in which a vector, or each rank's shard of one, is sent."""
    most = max(ELEMENTS_PER_MESSAGE // ranks, 1)
    return (slice(start, start + most) for start in range(0, length, most))


class CommunicationThread:
    """The background thread that runs MPI's collectives, one at a time."""

    def __init__(self, communicator: Any, in_place: object) -> None:
        self._communicator, self._in_place, self._ranks = communicator, in_place, int(communicator.size)
        self._thread, self._is_awaited = ThreadPoolExecutor(1), threading.Event()

    def start(self, work: Callable[..., object], *vectors: Array) -> Future[Any]:
        return self._thread.submit(work, *vectors)

    def wait(self, started: Future[Any]) -> None:
        if not started.done():
            self._is_awaited.set()
        try:
            started.result()
        finally:
            self._is_awaited.clear()

    def _finish(self, request: Any) -> None:
        while not request.Test():
            if self._is_awaited.wait(SECONDS_BETWEEN_CALLS):
                request.Wait()

    def all_reduce(self, vector: Array) -> None:
        if vector.nbytes >= LONG_BYTES and not len(vector) % self._ranks:
            shard = np.empty(len(vector) // self._ranks, vector.dtype)
            self.reduce_scatter(vector, shard)
            vector.reshape(self._ranks, -1)[self._communicator.rank] = shard
            self.all_gather(vector)
            return
        for chunk in stretches(len(vector)):
            self._finish(self._communicator.Iallreduce(self._in_place, vector[chunk]))

    def reduce_scatter(self, source: Array, target: Array) -> None:
        shards = source.reshape(self._ranks, len(target))
        for chunk in stretches(len(target), self._ranks):
            message = np.ascontiguousarray(shards[:, chunk])  # the request keeps no reference to it
            self._finish(self._communicator.Ireduce_scatter_block(message, target[chunk]))

    def all_gather(self, vector: Array) -> None:
        """Fill `vector` with the other ranks' shards. This rank's must be in its place already."""
        shards = vector.reshape(self._ranks, len(vector) // self._ranks)
        for chunk in stretches(shards.shape[1], self._ranks):
            message = np.ascontiguousarray(shards[:, chunk])
            self._finish(self._communicator.Iallgather(self._in_place, message.view(UINT8)))  # MPI has no 16-bit floats
            if not np.may_share_memory(message, shards):
                shards[:, chunk] = message
