"""This machine's own cores and memory, as a device."""

from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.cpu.executable import CpuExecutable
from benday.backends.cpu.loader import current_loader
from benday.backends.cpu.memory import HostMemory, allocate, on_host
from benday.backends.device import Allocation, Collectives, Device, Executable
from benday.backends.image import Image, Place
from benday.base.errors import ToolchainError
from benday.base.system import available_bytes
from benday.ir.arrays import read_only
from benday.ir.types import UINT8, Array


class CpuDevice(Device):
    def __init__(self, threads: int) -> None:
        self._threads = threads

    def allocate(self, size: int) -> Allocation:
        return HostMemory(allocate(size))

    def adopt(self, array: Array) -> Allocation:
        return HostMemory(read_only(np.require(array, requirements=["C", "A"]).reshape(-1).view(UINT8)))

    def read(self, memory: Allocation, place: Place) -> Array:
        view = on_host(memory).view(place)
        view.flags.writeable = False
        return view

    def write(self, memory: Allocation, place: Place, array: ArrayLike) -> None:
        on_host(memory).view(place)[...] = array

    def available_bytes(self) -> int:
        return available_bytes()

    def prepare(self) -> None:
        with suppress(ToolchainError):  # a fault of the model or the batch comes first, and `load` meets this again
            current_loader().start_on_runtime()

    def load(self, image: Image, collectives: Collectives | None) -> Executable:
        return CpuExecutable(image, self._threads, collectives)
