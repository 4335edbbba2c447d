"""A schedule with its kernels built. Running it is one native call."""

import ctypes
import threading
from collections.abc import Sequence

import numpy as np

from benday.codegen.c_source import PRELUDE, function_body, function_source
from benday.errors import NonFiniteError
from benday.ir.types import Array
from benday.loops.syntax import Procedure
from benday.loops.writer import ceil_divide
from benday.ops.indexing import Checked
from benday.planning.schedule import Operand, Schedule
from benday.runtime.exchanges import Exchanges
from benday.runtime.memory import Arena, State, owned_copy
from benday.runtime.replicas import Replicas
from benday.runtime.series import Stream, cursors_of
from benday.runtime.table import ARENA, STATE, Table, kernel_words
from benday.runtime.threads import Threads
from benday.runtime.toolchain import current_toolchain, usable_cores

#: Starting a compiler costs about as much as compiling this much text.
SMALLEST_FILE = 6000


class _Call(ctypes.Structure):
    """`struct call` of native/driver.c."""

    _fields_ = (
        ("table", ctypes.c_void_p),
        ("words", ctypes.c_int64),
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


def _load_kernels(procedures: Sequence[Procedure]) -> list[int]:
    """Their addresses. Those that this process has not seen are built, in a few files of about equal size."""
    toolchain, bodies = current_toolchain(), [function_body(procedure) for procedure in procedures]
    missing = sorted({body for body in bodies if body not in toolchain.kernels}, key=lambda body: (-len(body), body))
    count = min(usable_cores(), len(missing), ceil_divide(sum(map(len, missing)), SMALLEST_FILE))
    groups = [missing[first::count] for first in range(count)]
    sources = [PRELUDE + "".join(function_source(f"kernel{i}", body) for i, body in enumerate(g)) for g in groups]
    for group, library in zip(groups, toolchain.libraries(sources) if sources else (), strict=True):
        for number, body in enumerate(group):
            toolchain.kernels[body] = ctypes.cast(library[f"kernel{number}"], ctypes.c_void_p).value or 0
    return [toolchain.kernels[body] for body in bodies]


class Executable:
    def __init__(
        self,
        schedule: Schedule,
        inputs: Sequence[Operand | None],
        threads: int,
        replicas: Replicas | None,
        is_training: bool,
    ) -> None:
        """`inputs` are those of the schedule that the caller fills in."""
        procedures = {entry: entry.procedure for entry in schedule.all_entries() if entry.procedure}
        self.exchanges = Exchanges([entry for entry in schedule.entries if entry.kind == "collective"], replicas)
        functions = dict(zip(procedures, _load_kernels(list(procedures.values())), strict=True))
        table = Table(schedule, functions | self.exchanges.addresses)
        self.kernel_count = len(table.kernels)
        self._checks = {number: entry.nodes[0].op for number, entry in enumerate(table.kernels) if entry.can_fail}
        self._words, self._constants = np.array(table.words, np.int64), table.constants
        self._bases = np.zeros(table.base_count + len(inputs) + len(schedule.results), np.uintp)
        self._first_stream_base = table.base_count
        for base, array in table.constants.items():
            self._bases[base] = array.ctypes.data
        self._run = current_toolchain().runtime().benday_run
        self._threads = Threads(threads if any(procedure.tasks > 1 for procedure in procedures.values()) else 1)
        self._call = _Call(self._words.ctypes.data, len(self._words), self._bases.ctypes.data, steps=1)
        self._call.flush_denormals = is_training
        self._call.scratch_bytes, all_scratch = schedule.scratch_bytes(threads)
        self._scratch_start, self._arena_bytes = schedule.arena_bytes, schedule.arena_bytes + all_scratch
        self.inputs, self.results = inputs, schedule.results
        self._exchanged = [*inputs, *schedule.results]

    def _prepare(self, arena: Arena, state: State) -> None:
        arena.reserve(self._arena_bytes)
        self._bases[ARENA], self._bases[STATE] = arena.address, state.address
        self._call.threads, self._call.scratch = self._threads.choose(), arena.address + self._scratch_start

    def _failure(self, call: _Call, context: str = "") -> BaseException:
        if self.exchanges.failure:
            failure, self.exchanges.failure = self.exchanges.failure, None
            return failure
        op = self._checks[call.failed_kernel]
        assert isinstance(op.definition, Checked)
        error = op.definition.error(op, call.failed_position, call.failed_value)
        error = type(error)(f"{context}{error}")
        # The other ranks wait at the first collective. A non-finite value is found after it, by all of them.
        if self.exchanges.replicas and not isinstance(error, NonFiniteError):
            self.exchanges.replicas.agree(failure=error)
        return error

    def run(
        self, arena: Arena, state: State, inputs: Sequence[Array], seconds: Array | None = None
    ) -> list[Array | None]:
        """An empty result is None. If `seconds` is given, each kernel adds its time to it, in the table's order."""
        self._prepare(arena, state)
        views = arena.views(self._exchanged)
        for view, array in zip(views, inputs, strict=False):
            if view is not None:
                view[...] = array
        call = _Call.from_buffer_copy(self._call)
        call.seconds = None if seconds is None else seconds.ctypes.data
        # A signal handled inside a collective's Python would end the step half way, so those run in another thread.
        if self._run_interruptibly(call) if self.exchanges.replicas else self._run(ctypes.byref(call)):
            raise self._failure(call)
        if call.threads > 1:
            self._threads.record(call.working_seconds, call.waiting_seconds)
        return [None if view is None else owned_copy(view) for view in views[len(inputs) :]]

    def run_series(
        self, arena: Arena, state: State, steps: int, inputs: list[Stream], results: list[Stream], summing: bool
    ) -> None:
        transfers = [
            *(each.transfer(inwards=True) for each in inputs),
            *(each.transfer(False, summing) for each in results),
        ]
        functions, entries = _load_kernels([procedure for procedure, _ in transfers]), []
        for number, (stream, (procedure, is_row)) in enumerate(zip([*inputs, *results], transfers, strict=True)):
            row, inside = [self._first_stream_base + number, 0], [ARENA, stream.operand.byte_offset]
            entries.append(
                kernel_words(functions[number], procedure.tasks, 0, [row if each else inside for each in is_row])
            )
        words = np.concatenate([*entries[: len(inputs)], self._words, *entries[len(inputs) :]], dtype=np.int64)
        cursors = cursors_of([*inputs, *results], self._first_stream_base)
        self._prepare(arena, state)
        call = _Call.from_buffer_copy(self._call)
        call.table, call.words, call.seconds = words.ctypes.data, len(words), None
        call.steps, call.cursors, call.cursor_count = steps, cursors.ctypes.data, len(cursors)
        if self._run_interruptibly(call):
            raise self._failure(
                call, f"In batch {call.completed} of {steps}, counted from 0 (those before it are done): "
            )

    def _run_interruptibly(self, call: _Call) -> bool:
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
