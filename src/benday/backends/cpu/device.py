"""This machine's own cores and memory, as a device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from numpy.typing import ArrayLike

from benday.backends.cpu.executable import CpuExecutable
from benday.backends.cpu.loader import CORE_SOURCES, RUNTIME_SOURCE, current_loader
from benday.backends.cpu.memory import HostMemory, allocate, on_host
from benday.backends.device import Allocation, Device, LoadedExecutable
from benday.backends.executable import Executable, Place
from benday.base.errors import ToolchainError
from benday.base.system import available_bytes, usable_cores
from benday.ir.types import Array, DType

BYTES_PER_WRITER = 8 << 20


class CpuDevice(Device):
    """The device that keeps tensors in the process's memory and runs kernels on its threads."""

    is_host = True

    def __init__(self, threads: int, likely_core: DType | None = None) -> None:
        """`likely_core` is a matmul core beside float32's that is worth building while Python plans."""
        self._threads, self._likely_core = threads, likely_core

    def allocate(self, size: int) -> Allocation:
        return HostMemory(allocate(size))

    def read(self, memory: Allocation, place: Place) -> Array:
        view = on_host(memory).view(place)
        view.flags.writeable = False
        return view

    def write(self, memory: Allocation, place: Place, array: ArrayLike) -> None:
        on_host(memory).view(place)[...] = array

    def write_all(self, memory: Allocation, arrays: Sequence[tuple[Place, Array]]) -> None:
        """Write the arrays on several threads, since the time goes to the system's first touch of each page."""
        threads = min(self._threads, usable_cores(), sum(place.size for place, _ in arrays) // BYTES_PER_WRITER)
        if threads < 2:
            super().write_all(memory, arrays)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda pair: self.write(memory, *pair), sorted(arrays, key=lambda pair: -pair[0].size)))

    def available_bytes(self) -> int:
        return available_bytes()

    def prepare(self) -> None:
        with suppress(ToolchainError):  # a fault of the model or the batch comes first, and `load` meets this again
            current_loader().start_on(RUNTIME_SOURCE)
            if self._likely_core is not None:
                current_loader().start_on(CORE_SOURCES[self._likely_core])

    def load(self, executable: Executable) -> LoadedExecutable:
        return CpuExecutable(executable, self._threads)
