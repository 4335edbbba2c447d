"""An executable with its kernels built. Running it is one native call."""

import ctypes
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.codegen.c_source import function_body, stored_type
from benday.backends.commands import kernel_words
from benday.backends.cpu.blas import sgemm_address
from benday.backends.cpu.cores import cores_called
from benday.backends.cpu.headers import BLAS_PRODUCT
from benday.backends.cpu.host_calls import HostCalls
from benday.backends.cpu.loader import CORE_SOURCES, Loaded, current_loader
from benday.backends.cpu.memory import HostMemory, on_host, owned_copy
from benday.backends.cpu.series import copying_kernel, cursors_of
from benday.backends.cpu.streaming import WeightStream
from benday.backends.device import Allocation, Host, LoadedExecutable, Stream, in_series
from benday.backends.executable import ARENA, STATE, Executable
from benday.backends.store import WeightStore
from benday.base.interrupts import to_its_end
from benday.base.system import usable_cores
from benday.ir.types import INT64, Array


class _Run(ctypes.Structure):
    """`struct run_settings` of native/driver.c."""

    _fields_ = (
        ("commands", ctypes.c_void_p),
        ("words", ctypes.c_int64),
        ("kernels", ctypes.c_void_p),
        ("bases", ctypes.c_void_p),
        ("base_count", ctypes.c_int64),
        ("core_f64", ctypes.c_void_p),
        ("core_bf16", ctypes.c_void_p),
        ("core_i16", ctypes.c_void_p),
        ("sgemm", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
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


class CpuExecutable(LoadedExecutable):
    """An executable whose kernels are compiled and loaded, which the native driver runs."""

    def __init__(self, executable: Executable, threads: int) -> None:
        self.executable = executable
        self._calls = HostCalls(executable.transfers)
        loader = current_loader()
        self._load = partial(loader.load, processes=min(threads, usable_cores()))
        self._loaded = self._load(executable.sources)
        self._loaded.runtime.watch_mapped_files()
        self._loaded_for_series: Loaded | None = None
        self._stream: WeightStream | None = None
        # The last is the stream's, once there is one.
        self._kernels = np.array([*self._loaded.addresses, self._calls.address or 0, 0], np.uintp)
        self._places = [*(place for _, place in executable.inputs), *executable.results.values()]
        # A series has a base for each place.
        self._bases = np.zeros(executable.base_count + len(self._places), np.uintp)
        for base, array in executable.constants.items():
            self._bases[base] = array.ctypes.data
        self._store_version: object = None
        self._run = partial(self._loaded.runtime.run, threads=threads if executable.is_shared else 1)
        self._settings = _Run(
            executable.commands.ctypes.data, len(executable.commands), self._kernels.ctypes.data, steps=1
        )
        self._settings.bases, self._settings.scratch_stride = self._bases.ctypes.data, executable.scratch_stride
        self._settings.base_count = executable.base_count
        for core in CORE_SOURCES.keys() & cores_called(executable.sources):
            setattr(self._settings, f"core_{stored_type(core)}", loader.core_for(core))
        if any(BLAS_PRODUCT in source for source in executable.sources):
            self._settings.sgemm = sgemm_address()
        self._settings.flush_denormals = executable.flushes_denormals

    def _prepare(self, arena: HostMemory, store: WeightStore) -> _Run:
        if self._store_version is not store.version:
            assert store.layout.state_tensors == self.executable.state_tensors
            self._bases[STATE] = on_host(store.state).address
            for base, (name, offset, _) in self.executable.borrowed.items():
                self._bases[base] = store.borrow(name).ctypes.data + offset
            self._store_version = store.version
        self._bases[ARENA] = arena.address
        settings = _Run.from_buffer_copy(self._settings)
        settings.scratch = arena.address + self.executable.packed_bytes
        commands = self._commands(store)
        settings.commands, settings.words = commands.ctypes.data, len(commands)
        return settings

    def _commands(self, store: WeightStore) -> Array:
        if not store.streams:
            return self.executable.commands
        if self._stream is None:
            self._stream = WeightStream(self.executable, len(self._kernels) - 1)
            self._kernels[-1] = self._stream.address
        return self._stream.commands

    def _failure(self, settings: _Run, context: str = "") -> BaseException:
        if self._calls.failure:
            failure, self._calls.failure = self._calls.failure, None
            return failure
        fault = settings.failed_kernel, settings.failed_position, settings.failed_value
        return self.error_of(*fault, context)

    def run(
        self,
        arena: Allocation,
        store: WeightStore,
        host: Host,
        inputs: Sequence[ArrayLike],
        seconds: Array | None = None,
    ) -> dict[str, Array]:
        memory = on_host(arena)
        settings, views = self._prepare(memory, store), memory.views(self._places)
        for view, array in zip(views, inputs, strict=False):
            view[...] = array
        settings.seconds = None if seconds is None else seconds.ctypes.data
        # A signal handled inside a host call's Python would end the step half way, so those run in another thread.
        calls_host = self.executable.transfers or store.streams
        if self._run_interruptibly(settings, host, store) if calls_host else self._run(settings):
            raise self._failure(settings)

        return dict(zip(self.executable.results, map(owned_copy, views[len(inputs) :]), strict=True))

    def run_series(
        self,
        arena: Allocation,
        store: WeightStore,
        host: Host,
        steps: int,
        inputs: Sequence[Stream],
        results: Sequence[Stream],
        summing: bool,
    ) -> None:
        streams, first_base = [*inputs, *results], self.executable.base_count
        copies = [
            copying_kernel(stream.place, stream.rows.dtype, first_base + n, n < len(inputs), summing)
            for n, stream in enumerate(streams)
        ]
        self._loaded_for_series = self._load([function_body(procedure) for procedure, _ in copies])
        step = self._commands(store)
        kernels = np.append(self._kernels, np.array(self._loaded_for_series.addresses, np.uintp))
        words = [
            kernel_words(number, procedure.tasks, 0, addresses, procedure.arguments)
            for number, (procedure, addresses) in enumerate(copies, len(self._kernels))
        ]
        commands = np.concatenate([*words[: len(inputs)], step, *words[len(inputs) :]], dtype=INT64)
        cursors, settings = cursors_of(streams, first_base, store), self._prepare(on_host(arena), store)
        settings.commands, settings.words, settings.kernels = commands.ctypes.data, len(commands), kernels.ctypes.data
        settings.steps, settings.cursors, settings.cursor_count = steps, cursors.ctypes.data, len(cursors)
        if self._run_interruptibly(settings, host, store):
            raise self._failure(settings, in_series(settings.completed, steps))

    def _run_interruptibly(self, settings: _Run, host: Host, store: WeightStore) -> bool:
        self._calls.host, self._calls.failure = host, None
        try:
            with self._stream.running(store) if self._stream and store.streams else nullcontext():
                return bool(to_its_end(partial(self._run, settings), hurry=partial(setattr, settings, "stop", 1)))
        finally:
            self._calls.host = None
