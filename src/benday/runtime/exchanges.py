"""The host calls through which a step's native code reaches MPI. The C sees only function pointers."""

import ctypes
from collections.abc import Callable

import numpy as np

from benday.ir.types import Array
from benday.planning.schedule import Entry, Operand
from benday.runtime.replicas import Replicas

#: The signature of a kernel, so that the driver needs no other kind of entry.
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.c_int64, ctypes.c_void_p)


class Exchanges:
    """A step's collectives, in order. The first begins by agreeing that every rank has passed its own checks."""

    def __init__(self, entries: list[Entry], replicas: Replicas | None) -> None:
        self.replicas = replicas if entries else None
        #: What stopped a collective, for the caller to raise once the native call has returned.
        self.failure: BaseException | None = None
        self._callbacks = [_Kernel(self._callback(entry, is_first=entry is entries[0])) for entry in entries]
        pointers = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks)
        self.addresses = dict(zip(entries, pointers, strict=True))

    def _callback(self, entry: Entry, is_first: bool) -> Callable[..., int]:
        kind, operands, replicas = entry.nodes[0].op.type, entry.operands, self.replicas
        assert replicas is not None

        def exchange(pointers: "ctypes._Pointer[ctypes.c_void_p]", *_: object) -> int:
            try:
                if is_first:
                    replicas.agree()
                replicas.exchange(kind, *(_vector(pointers[at], operand) for at, operand in enumerate(operands)))
            except BaseException as error:  # nothing can be raised through C
                self.failure = error
                return 1
            return 0

        return exchange


def _vector(address: int, operand: Operand) -> Array:
    place = operand.physical
    assert place.is_packed
    memory = (ctypes.c_char * (place.size * place.value.dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), place.value.dtype)
