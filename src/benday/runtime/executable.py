"""A schedule with its kernels built. Running it is one native call."""

import ctypes
import os
from collections.abc import Sequence

import numpy as np

from benday.codegen.c_source import PRELUDE, function_body, function_source
from benday.ir.types import Array
from benday.loops.writer import ceil_divide
from benday.ops.indexing import Checked
from benday.planning.schedule import Entry, Operand, Schedule
from benday.runtime.memory import Arena, State, view_of
from benday.runtime.table import ARENA, STATE, Table
from benday.runtime.toolchain import Toolchain, current_toolchain, usable_cores

#: Starting a compiler costs about as much as compiling this much text.
SMALLEST_FILE = 6000

_threads_started_in: int | None = None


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
        ("failed_kernel", ctypes.c_int64),
        ("failed_position", ctypes.c_int64),
        ("failed_value", ctypes.c_double),
    )


def _load_kernels(toolchain: Toolchain, bodies: Sequence[str]) -> None:
    """Build those that this process has not seen, in a few files of about equal size."""
    missing = sorted({body for body in bodies if body not in toolchain.kernels}, key=lambda body: (-len(body), body))
    count = min(usable_cores(), len(missing), ceil_divide(sum(map(len, missing)), SMALLEST_FILE))
    groups = [missing[first::count] for first in range(count)]
    sources = [PRELUDE + "".join(function_source(f"kernel{i}", body) for i, body in enumerate(g)) for g in groups]
    for group, library in zip(groups, toolchain.libraries(sources), strict=True):
        for number, body in enumerate(group):
            toolchain.kernels[body] = ctypes.cast(library[f"kernel{number}"], ctypes.c_void_p).value or 0


def _safe_threads(threads: int) -> int:
    """OpenMP's threads do not survive a fork, and a child that waited for them would hang."""
    global _threads_started_in
    if threads > 1 and _threads_started_in is None:
        _threads_started_in = os.getpid()
    return threads if _threads_started_in == os.getpid() else 1


class Executable:
    def __init__(self, schedule: Schedule, inputs: Sequence[Operand | None], threads: int) -> None:
        """`inputs` are those of the schedule that the caller fills in."""
        toolchain = current_toolchain()
        bodies: dict[Entry, str] = {e: function_body(e.procedure) for e in schedule.all_entries() if e.procedure}
        _load_kernels(toolchain, list(bodies.values()))
        table = Table(schedule, lambda entry: toolchain.kernels[bodies[entry]])
        self._checks = {number: entry.nodes[0].op for number, entry in enumerate(table.kernels) if entry.can_fail}
        self._words, self._constants = np.array(table.words, np.int64), table.constants
        self._bases = (ctypes.c_void_p * table.base_count)()
        for base, array in table.constants.items():
            self._bases[base] = array.ctypes.data
        self._run = toolchain.runtime().benday_run
        self._threads = threads if any(entry.procedure and entry.procedure.tasks > 1 for entry in bodies) else 1
        self._call = _Call(self._words.ctypes.data, len(self._words), ctypes.addressof(self._bases))
        self._call.scratch_bytes, all_scratch = schedule.scratch_bytes(threads)
        self._scratch_start, self._arena_bytes = schedule.arena_bytes, schedule.arena_bytes + all_scratch
        self._inputs, self._results = inputs, schedule.results

    def run(
        self, arena: Arena, state: State, inputs: Sequence[Array], seconds: Array | None = None
    ) -> list[Array | None]:
        """An empty result is None. If `seconds` is given, each kernel adds its time to it, in the table's order."""
        block, call = arena.reserve(self._arena_bytes), self._call
        for operand, array in zip(self._inputs, inputs, strict=True):
            if operand:
                np.copyto(_view(block, operand), array, casting="unsafe")
        self._bases[ARENA], self._bases[STATE] = arena.address, state.address
        call.threads, call.scratch = _safe_threads(self._threads), arena.address + self._scratch_start
        call.seconds = None if seconds is None else seconds.ctypes.data
        if self._run(ctypes.byref(call)):
            op = self._checks[call.failed_kernel]
            assert isinstance(op.definition, Checked)
            raise op.definition.error(op, call.failed_position, call.failed_value)
        return [_view(block, operand).copy() if operand else None for operand in self._results]


def _view(block: Array, operand: Operand) -> Array:
    place = operand.physical
    return view_of(block, operand.byte_offset, place.value.dtype, place.shape, place.strides)
