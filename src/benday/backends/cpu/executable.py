"""An image with its kernels built. Running it is one native call."""

import ctypes
import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.codegen.c_source import function_body
from benday.backends.commands import kernel_words
from benday.backends.cpu.exchanges import Exchanges
from benday.backends.cpu.loader import Loaded, current_loader
from benday.backends.cpu.memory import HostMemory, on_host, owned_copy
from benday.backends.cpu.series import copying_kernel, cursors_of
from benday.backends.device import Allocation, Collectives, Executable, Stream
from benday.backends.image import ARENA, STATE, Image
from benday.backends.store import WeightStore
from benday.base.errors import NonFiniteError
from benday.base.system import usable_cores
from benday.ir.types import FLOAT64, INT64, Array


class _Run(ctypes.Structure):
    """`struct run_settings` of native/driver.c."""

    _fields_ = (
        ("commands", ctypes.c_void_p),
        ("words", ctypes.c_int64),
        ("kernels", ctypes.c_void_p),
        ("bases", ctypes.c_void_p),
        ("core_f64", ctypes.c_void_p),
        ("team", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("scratch_stride", ctypes.c_int64),
        ("seconds", ctypes.c_void_p),
        ("flush_denormals", ctypes.c_int64),
        ("steps", ctypes.c_int64),
        ("cursors", ctypes.c_void_p),
        ("cursor_count", ctypes.c_int64),
        ("stop", ctypes.c_int64),
        ("completed", ctypes.c_int64),
        ("failed_kernel", ctypes.c_int64),
        ("failed_position", ctypes.c_int64),
        ("failed_value", ctypes.c_double),
    )


class CpuExecutable(Executable):
    def __init__(self, image: Image, threads: int, collectives: Collectives | None) -> None:
        self.image = image
        self._exchanges = Exchanges(image.transfers, collectives)
        loader = current_loader()
        self._load = partial(loader.load, processes=min(threads, usable_cores()))
        self._loaded = self._load(image.sources)
        self._loaded.runtime.watch_mapped_files()
        self._loaded_for_series: Loaded | None = None
        self._kernels = np.array([*self._loaded.addresses, *self._exchanges.addresses], np.uintp)
        self._places = [*(place for _, place in image.inputs), *image.results.values()]
        self._bases = np.zeros(image.base_count + len(self._places), np.uintp)  # a series has a base for each place
        for base, array in image.constants.items():
            self._bases[base] = array.ctypes.data
        self._store_version: object = None
        self._run = partial(self._loaded.runtime.run, threads=threads if max(image.tasks, default=0) > 1 else 1)
        self._settings = _Run(image.commands.ctypes.data, len(image.commands), self._kernels.ctypes.data, steps=1)
        self._settings.bases, self._settings.scratch_stride = self._bases.ctypes.data, image.scratch_stride
        if FLOAT64.name in image.product_types:
            self._settings.core_f64 = loader.core_for_doubles()
        self._settings.flush_denormals = image.flushes_denormals

    def _prepare(self, arena: HostMemory, store: WeightStore) -> _Run:
        if self._store_version is not store.version:
            assert store.layout.slots == self.image.slots
            self._bases[STATE] = on_host(store.state).address
            for base, (name, offset) in self.image.borrowed.items():
                self._bases[base] = on_host(store.borrow(name)).address + offset
            self._store_version = store.version
        self._bases[ARENA] = arena.address
        settings = _Run.from_buffer_copy(self._settings)
        settings.scratch = arena.address + self.image.packed_bytes
        return settings

    def _failure(self, settings: _Run, context: str = "") -> BaseException:
        if self._exchanges.failure:
            failure, self._exchanges.failure = self._exchanges.failure, None
            return failure
        error = self.image.failures[settings.failed_kernel].error(settings.failed_position, settings.failed_value)
        error = type(error)(f"{context}{error}")
        # The other ranks wait at the first collective. A non-finite value is found after it, by all of them.
        if self._exchanges.collectives and not isinstance(error, NonFiniteError):
            self._exchanges.collectives.agree(failure=error)
        return error

    def run(
        self, arena: Allocation, store: WeightStore, inputs: Sequence[ArrayLike], seconds: Array | None = None
    ) -> dict[str, Array]:
        memory = on_host(arena)
        settings, views = self._prepare(memory, store), memory.views(self._places)
        for view, array in zip(views, inputs, strict=False):
            view[...] = array
        settings.seconds = None if seconds is None else seconds.ctypes.data
        # A signal handled inside a collective's Python would end the step half way, so those run in another thread.
        if self._run_interruptibly(settings) if self._exchanges.collectives else self._run(settings):
            raise self._failure(settings)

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
        self._loaded_for_series = self._load([function_body(each) for each, _ in copies])
        kernels = np.append(self._kernels, np.array(self._loaded_for_series.addresses, np.uintp))
        words = [
            kernel_words(number, procedure.tasks, 0, addresses, procedure.arguments)
            for number, (procedure, addresses) in enumerate(copies, len(self._kernels))
        ]
        commands = np.concatenate([*words[: len(inputs)], self.image.commands, *words[len(inputs) :]], dtype=INT64)
        cursors, settings = cursors_of(streams, first_base, store), self._prepare(on_host(arena), store)
        settings.commands, settings.words, settings.kernels = commands.ctypes.data, len(commands), kernels.ctypes.data
        settings.steps, settings.cursors, settings.cursor_count = steps, cursors.ctypes.data, len(cursors)
        if self._run_interruptibly(settings):
            context = f"In batch {settings.completed} of {steps}, counted from 0 (those before it are done): "
            raise self._failure(settings, context)

    def _run_interruptibly(self, settings: _Run) -> bool:
        """Python handles signals only in its main thread, so that thread waits, and asks the call to stop if hit."""
        status: list[int] = []
        running = threading.Lock()  # held for as long as native code may touch the memory

        def work() -> None:
            with running:
                status.append(0 if settings.stop else self._run(settings))

        worker = threading.Thread(target=work)
        try:
            worker.start()
            worker.join()
        finally:
            settings.stop = 1
            _wait_for(running)
        return bool(status[0])


def _wait_for(lock: threading.Lock) -> None:
    while True:
        try:
            with lock:
                return
        except KeyboardInterrupt:  # a second one: the step under way must still end first
            continue
