"""A card as a device."""

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.cpu.device import CpuDevice
from benday.backends.cuda.driver import Card, find_card
from benday.backends.cuda.executable import CudaExecutable
from benday.backends.cuda.lane import Lane
from benday.backends.cuda.memory import on_card
from benday.backends.device import Allocation, Device, LoadedExecutable
from benday.backends.executable import Executable, Place
from benday.base.errors import ToolchainError
from benday.ir.arrays import read_only
from benday.ir.types import UINT8, Array

#: For what the driver allocates after a plan has been made: the kernels' code, the graphs and cuBLASLt's own needs.
RESERVED_BYTES = 300 << 20


class CudaDevice(Device):
    """The device that keeps tensors in a GPU's memory and runs kernels on it."""

    def __init__(self, card: Card, threads: int) -> None:
        self._card = card
        with card.current():
            self.lane = Lane(card, threads)

    def allocate(self, size: int) -> Allocation:
        with self._card.current():
            memory = self.lane.weights.allocate(size)
            self.lane.main.clear(memory.address, size)
            self.lane.main.wait()
        return memory

    def read(self, memory: Allocation, place: Place) -> Array:
        block, span = np.empty(len(place.span), UINT8), place.span
        with self._card.current():
            self.lane.main.copy_now("DtoH", block.ctypes.data, on_card(memory).address + span.start, len(span))
        return read_only(place.view(block, span.start))

    def write(self, memory: Allocation, place: Place, array: ArrayLike) -> None:
        block, span = np.empty(place.size, UINT8), place.span
        assert len(span) == place.size
        place.view(block, span.start)[...] = array
        with self._card.current():
            self.lane.main.copy_now("HtoD", on_card(memory).address + span.start, block.ctypes.data, len(span))

    def available_bytes(self) -> int:
        """Return the card's free memory, with what the copies of frozen weights take, since those can go."""
        with self._card.current():
            free = int(self._card.call("cuMemGetInfo")[0])
        return max(free + self.lane.weights.size + self.lane.region.size - RESERVED_BYTES, 0)

    def prepare(self) -> None:
        """Do nothing, since CUDA kernels share no runtime."""

    def load(self, executable: Executable) -> LoadedExecutable:
        with self._card.current():
            if executable.streams:
                self.lane.weights.drop()
            return CudaExecutable(executable, self.lane)


class MissingDevice(CpuDevice):
    """Stands in for a GPU that cannot be used.

    It keeps weights on the host, so that a model can be planned and saved where it cannot run.
    """

    def __init__(self, reason: ToolchainError) -> None:
        super().__init__(threads=1)
        self._reason = str(reason)

    def prepare(self) -> None:
        raise ToolchainError(self._reason)

    def load(self, executable: Executable) -> LoadedExecutable:
        raise ToolchainError(self._reason)


def open_device(card: int | None, local_rank: int, threads: int) -> Device:
    try:
        return CudaDevice(find_card(card, local_rank), threads)
    except ToolchainError as error:
        return MissingDevice(error)
