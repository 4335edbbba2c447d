"""An image with its kernels built. Running it is one native call."""

import ctypes
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.codegen.c_source import function_body, function_source
from benday.backends.commands import kernel_words
from benday.backends.cpu.exchanges import Exchanges
from benday.backends.cpu.memory import HostMemory, on_host, owned_copy
from benday.backends.cpu.series import copying_kernel, cursors_of
from benday.backends.cpu.threads import Threads
from benday.backends.cpu.toolchain import current_toolchain
from benday.backends.device import Allocation, Collectives, Executable, Stream
from benday.backends.image import ARENA, STATE, Image
from benday.backends.store import WeightStore
from benday.base.errors import NonFiniteError
from benday.base.sizes import ceil_divide
from benday.base.system import usable_cores
from benday.ir.types import INT64, Array

#: Starting a compiler costs about as much as compiling this much text.
SMALLEST_FILE = 6000
PRELUDE = '#include "attention.c"\n'


class _Run(ctypes.Structure):
    """`struct run_settings` of native/driver.c."""

    _fields_ = (
        ("commands", ctypes.c_void_p),
        ("words", ctypes.c_int64),
        ("kernels", ctypes.c_void_p),
        ("bases", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
        ("seconds", ctypes.c_void_p),
        ("flush_denormals", ctypes.c_int64),
        ("steps", ctypes.c_int64),
        ("cursors", ctypes.c_void_p),
        ("cursor_count", ctypes.c_int64),
        ("stop", ctypes.c_int64),
        ("completed", ctypes.c_int64),
        ("working_seconds", ctypes.c_double),
        ("waiting_seconds", ctypes.c_double),
        ("failed_kernel", ctypes.c_int64),
        ("failed_position", ctypes.c_int64),
        ("failed_value", ctypes.c_double),
    )


def _load_kernels(bodies: Sequence[str]) -> list[int]:
    """Their addresses. Those that this process has not seen are built, in a few files of about equal size."""
    toolchain = current_toolchain()
    missing = sorted({body for body in bodies if body not in toolchain.kernels}, key=lambda body: (-len(body), body))
    count = min(usable_cores(), len(missing), ceil_divide(sum(map(len, missing)), SMALLEST_FILE))
    groups = [missing[first::count] for first in range(count)]
    sources = [PRELUDE + "".join(function_source(f"kernel{i}", body) for i, body in enumerate(g)) for g in groups]
    for group, library in zip(groups, toolchain.libraries(sources) if sources else (), strict=True):
        for number, body in enumerate(group):
            toolchain.kernels[body] = ctypes.cast(library[f"kernel{number}"], ctypes.c_void_p).value or 0
    return [toolchain.kernels[body] for body in bodies]


class CpuExecutable(Executable):
    def __init__(self, image: Image, threads: int, collectives: Collectives | None) -> None:
        self.image = image
        self._exchanges = Exchanges(image.transfers, collectives)
        self._kernels = np.array([*_load_kernels(image.sources), *self._exchanges.addresses], np.uintp)
        self._places = [*(place for _, place in image.inputs), *image.results.values()]
        self._bases = np.zeros(image.base_count + len(self._places), np.uintp)  # a series has a base for each place
        self._constants = {base: np.require(each, requirements="A") for base, each in image.constants.items()}
        for base, array in self._constants.items():
            self._bases[base] = array.ctypes.data
        self._store_version: object = None
        self._run = current_toolchain().runtime().benday_run
        self._threads = Threads(threads if max(image.tasks, default=0) > 1 else 1)
        self._settings = _Run(image.commands.ctypes.data, len(image.commands), self._kernels.ctypes.data, steps=1)
        self._settings.bases, self._settings.scratch_bytes = self._bases.ctypes.data, image.scratch_stride
        self._settings.flush_denormals = image.flushes_denormals

    def _prepare(self, arena: HostMemory, store: WeightStore) -> _Run:
        if self._store_version is not store.version:
            assert store.layout.slots == self.image.slots
            self._bases[STATE] = on_host(store.state).address
            for base, (name, offset) in self.image.borrowed.items():
                self._bases[base] = on_host(store.borrow(name)).address + offset
            self._store_version = store.version
        self._bases[ARENA] = arena.address
        call = _Run.from_buffer_copy(self._settings)
        call.threads, call.scratch = self._threads.choose(), arena.address + self.image.packed_bytes
        return call

    def _failure(self, call: _Run, context: str = "") -> BaseException:
        if self._exchanges.failure:
            failure, self._exchanges.failure = self._exchanges.failure, None
            return failure
        error = self.image.failures[call.failed_kernel].error(call.failed_position, call.failed_value)
        error = type(error)(f"{context}{error}")
        # The other ranks wait at the first collective. A non-finite value is found after it, by all of them.
        if self._exchanges.collectives and not isinstance(error, NonFiniteError):
            self._exchanges.collectives.agree(failure=error)
        return error

    def run(
        self, arena: Allocation, store: WeightStore, inputs: Sequence[ArrayLike], seconds: Array | None = None
    ) -> dict[str, Array]:
        memory = on_host(arena)
        call, views = self._prepare(memory, store), memory.views(self._places)
        for view, array in zip(views, inputs, strict=False):
            view[...] = array
        call.seconds = None if seconds is None else seconds.ctypes.data
        # A signal handled inside a collective's Python would end the step half way, so those run in another thread.
        if self._run_interruptibly(call) if self._exchanges.collectives else self._run(ctypes.byref(call)):
            raise self._failure(call)
        if call.threads > 1:
            self._threads.record(call.working_seconds, call.waiting_seconds)
        return dict(zip(self.image.results, map(owned_copy, views[len(inputs) :]), strict=True))

    def run_series(
        self,
        arena: Allocation,
        store: WeightStore,
        steps: int,
        inputs: Sequence[Stream],
        results: Sequence[Stream],
        summing: bool,
    ) -> None:
        streams, first_base = [*inputs, *results], self.image.base_count
        copies = [copying_kernel(each, first_base + n, n < len(inputs), summing) for n, each in enumerate(streams)]
        kernels = np.append(
            self._kernels, np.array(_load_kernels([function_body(each) for each, _ in copies]), np.uintp)
        )
        words = [
            kernel_words(number, procedure.tasks, 0, addresses)
            for number, (procedure, addresses) in enumerate(copies, len(self._kernels))
        ]
        commands = np.concatenate([*words[: len(inputs)], self.image.commands, *words[len(inputs) :]], dtype=INT64)
        cursors, call = cursors_of(streams, first_base, store), self._prepare(on_host(arena), store)
        call.commands, call.words, call.kernels = commands.ctypes.data, len(commands), kernels.ctypes.data
        call.steps, call.cursors, call.cursor_count = steps, cursors.ctypes.data, len(cursors)
        if self._run_interruptibly(call):
            context = f"In batch {call.completed} of {steps}, counted from 0 (those before it are done): "
            raise self._failure(call, context)

    def _run_interruptibly(self, call: _Run) -> bool:
        """Python handles signals only in its main thread, so that thread waits, and asks the call to stop if hit."""
        status: list[int] = []
        running = threading.Lock()  # held for as long as native code may touch the memory

        def work() -> None:
            with running:
                status.append(0 if call.stop else self._run(ctypes.byref(call)))

        worker = threading.Thread(target=work)
        try:
            worker.start()
            worker.join()
        finally:
            call.stop = 1
            _wait_for(running)
        return bool(status[0])


def _wait_for(lock: threading.Lock) -> None:
    while True:
        try:
            with lock:
                return
        except KeyboardInterrupt:  # a second one: the step under way must still end first
            continue
