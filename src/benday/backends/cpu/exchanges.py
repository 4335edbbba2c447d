"""The host calls through which a step's native code reaches the other ranks. The C sees only function pointers."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from benday.backends.device import Collectives
from benday.backends.image import Transfer
from benday.ir.types import Array, DType

#: A kernel's leading arguments, so that the driver needs no other kind of command.
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))


class Exchanges:
    """A step's collectives, in order. The first begins by agreeing that every rank has passed its own checks."""

    def __init__(self, transfers: Sequence[Transfer], collectives: Collectives | None) -> None:
        self.collectives = collectives if transfers else None
        #: What stopped a collective, for the caller to raise once the native call has returned.
        self.failure: BaseException | None = None
        self._callbacks = [_Kernel(self._callback(each, is_first=not number)) for number, each in enumerate(transfers)]
        self.addresses = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks]

    def _callback(self, transfer: Transfer, is_first: bool) -> Callable[..., int]:
        collectives, lengths = self.collectives, (transfer.source_length, transfer.target_length)
        assert collectives is not None

        def exchange(pointers: "ctypes._Pointer[ctypes.c_void_p]") -> int:
            try:
                if is_first:
                    collectives.agree()
                vectors = (_vector(pointers[at], length, transfer.dtype) for at, length in enumerate(lengths))
                collectives.exchange(transfer.kind, *vectors)
            except BaseException as error:  # nothing can be raised through C
                self.failure = error
                return 1
            return 0

        return exchange


def _vector(address: int, length: int, dtype: DType) -> Array:
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
