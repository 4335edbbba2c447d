"""The call through which a step's native code starts and ends transfers. The C sees only a function pointer."""

import ctypes
from collections.abc import Sequence

import numpy as np

from benday.backends.commands import START
from benday.backends.device import Host
from benday.backends.executable import Transfer
from benday.ir.types import Array, DType

#: A kernel's leading arguments, so that the driver needs no other kind of command.
HostKernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int64))


class HostCalls:
    """The C callback that passes an executable's transfers on to the `Host`."""

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self._transfers = transfers
        #: The host of the run under way.
        self.host: Host | None = None
        #: What stopped a transfer, for the caller to raise once the native call has returned.
        self.failure: BaseException | None = None
        self._callback = HostKernel(self._call) if transfers else None
        self.address = self._callback and ctypes.cast(self._callback, ctypes.c_void_p).value

    def _call(self, pointers: Sequence[int], arguments: Sequence[int]) -> int:
        try:
            assert self.host is not None
            number, stage = arguments[:2]
            _, dtype, *lengths, _ = self._transfers[number]
            if stage == START:
                self.host.start(number, *(_vector(pointers[at], length, dtype) for at, length in enumerate(lengths)))
            else:
                self.host.wait(number)
        except BaseException as error:  # nothing can be raised through C
            self.failure = error
            return 1
        return 0


def _vector(address: int, length: int, dtype: DType) -> Array:
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address or 0)
    return np.frombuffer(memoryview(memory), dtype)
