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


class Fault(ctypes.Structure):
    _fields_ = (("check", ctypes.c_int64), ("position", ctypes.c_int64), ("value", ctypes.c_double))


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
        self._table = Table(schedule, lambda entry: toolchain.kernels[bodies[entry]])
        self._words = np.array(self._table.words, np.int64)
        self._bases = (ctypes.c_void_p * self._table.base_count)()
        for base, array in self._table.constants.items():
            self._bases[base] = array.ctypes.data
        self._run = toolchain.runtime().benday_run
        self._run.argtypes = [ctypes.c_void_p, ctypes.c_int64] * 3 + [ctypes.c_void_p]
        self._threads = threads if any(entry.procedure and entry.procedure.tasks > 1 for entry in bodies) else 1
        self._scratch_each, scratch_bytes = schedule.scratch_bytes(threads)
        self._scratch_start, self._arena_bytes = schedule.arena_bytes, schedule.arena_bytes + scratch_bytes
        self._inputs = inputs
        self._results = schedule.results
        self._fault = Fault()

    def run(self, arena: Arena, state: State, inputs: Sequence[Array]) -> list[Array | None]:
        """An empty result is None."""
        block = arena.reserve(self._arena_bytes)
        for operand, array in zip(self._inputs, inputs, strict=True):
            if operand:
                np.copyto(_view(block, operand), array, casting="unsafe")
        self._bases[ARENA] = address = block.ctypes.data
        self._bases[STATE] = state.block.ctypes.data
        scratch = address + self._scratch_start, self._scratch_each
        table = self._words.ctypes.data, len(self._words)
        if self._run(*table, self._bases, _safe_threads(self._threads), *scratch, ctypes.byref(self._fault)):
            op = self._table.checks[self._fault.check]
            assert isinstance(op.definition, Checked)
            raise op.definition.error(op, self._fault.position, self._fault.value)
        return [_view(block, operand).copy() if operand else None for operand in self._results]


def _view(block: Array, operand: Operand) -> Array:
    place = operand.physical
    return view_of(block, operand.byte_offset, place.value.dtype, place.shape, place.strides)
