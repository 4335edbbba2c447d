"""An executable's launches at fixed addresses, captured as graphs.

A step is one graph, unless it is cut at the host's transfers or at the windows of streamed weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from benday.backends.cuda.cublas import Matmul, alignment_of, matmul_for
from benday.backends.cuda.driver import Graph
from benday.backends.cuda.joining import Grid, grid_of, runs_of
from benday.backends.cuda.lane import Lane
from benday.backends.cuda.library import LIBRARY_POINTERS, layouts_in
from benday.backends.cuda.memory import CardMemory
from benday.backends.cuda.nvrtc import functions_of
from benday.backends.cuda.streaming import Window
from benday.backends.cuda.unrolling import Call
from benday.backends.cuda.writer import CHECKING_THREADS, POSITION_BITS, THREADS
from benday.backends.executable import Executable
from benday.ir.types import FLOAT64, INT64

WORD = 8


@dataclass
class Segment:
    """A graph, the window of weights that begins with it, and the calls to the host that follow it."""

    graph: Graph
    window: Window | None
    host_calls: list[Call] = field(default_factory=list)


class Recording:
    """The CUDA graphs of an executable. The card must be current for all its methods."""

    def __init__(
        self, executable: Executable, lane: Lane, calls: list[Call], gate_words: int, windows: Sequence[Window]
    ) -> None:
        self._executable, self._lane, self._functions = executable, lane, functions_of(lane.card)
        self.calls, self._gate_bytes = calls, gate_words * WORD
        self.windows = {window.first_call: window for window in windows}
        self._status = CardMemory(lane.card, CHECKING_THREADS * WORD + self._gate_bytes)
        self.fault_address = self._status.address + CHECKING_THREADS * WORD

        for_host = [sequence for sequence, call in enumerate(calls) if self.is_for_host(call)]
        cuts = sorted({0, *self.windows, *(sequence + 1 for sequence in for_host), len(calls)})
        parts = [range(start, end - self.is_for_host(calls[end - 1])) for start, end in pairwise(cuts)]
        launches = self.launches_of([run for part in parts for run in runs_of(calls, part)])
        self.segments: list[Segment] = []
        for part, end in zip(parts or [range(0)], cuts[1:] or [0], strict=True):
            if part or not self.segments or part.start in self.windows:
                own = {sequence: launches[sequence] for sequence in part if sequence in launches}
                graph = lane.card.capture(lane.main.handle, partial(self.enqueue, own, not self.segments))
                self.segments.append(Segment(graph, self.windows.get(part.start)))
            self.segments[-1].host_calls += calls[part.stop : end]

    def is_for_host(self, call: Call) -> bool:
        return call.source >= len(self._executable.sources)

    def launches_of(self, runs: Sequence[range]) -> dict[int, Grid | Matmul]:
        """Return the launch of each run of calls, by its first call, with its kernel loaded."""
        calls, sources = self.calls, self._executable.sources
        launches = {run.start: self._matmul(calls[run.start]) or grid_of(calls, run, sources) for run in runs}
        self._functions.load({grid.source for grid in launches.values() if isinstance(grid, Grid)}, self._lane.threads)
        return launches

    def _matmul(self, call: Call) -> Matmul | None:
        """Return the call as cuBLASLt's, or None if it is for a kernel of ours or the library has no algorithm."""
        if not call.library_words:
            return None
        layouts = tuple(layouts_in(call.library_words))
        matmul = matmul_for(self._lane.card, layouts, tuple(map(alignment_of, call.addresses[:4])))
        return matmul if matmul.is_supported else None

    def open_gates(self) -> None:
        """Clear the last step's fault, and what its loops and branches decided."""
        self._lane.main.clear(self.fault_address, self._gate_bytes)

    def enqueue(self, launches: dict[int, Grid | Matmul], opens_gates: bool = False) -> None:
        if opens_gates:
            self.open_gates()
        stream = self._lane.main.handle
        for sequence, launch in launches.items():
            if isinstance(launch, Matmul):
                launch.enqueue(self.calls[sequence].addresses[:LIBRARY_POINTERS], stream)
                continue
            parameters = np.array([self.fault_address, *launch.parameters], INT64)
            pointers = np.array([parameters.ctypes.data], np.uintp)  # the driver copies the one parameter
            function, sizes = self._functions.loaded[launch.source], (launch.blocks, 1, 1, THREADS, 1, 1)
            self._lane.card.call(
                "cuLaunchKernel", function, *sizes, launch.shared_bytes, stream, pointers.ctypes.data, 0
            )

    def fault(self, word: int) -> tuple[int, int, float]:
        """Return the launch, the position and the value of the failed check that left this word."""
        sequence, position = divmod(~word % 2**64, 1 << POSITION_BITS)
        value = np.empty((), FLOAT64)
        self._lane.main.copy_now(
            "DtoH", value.ctypes.data, self._status.address + position % CHECKING_THREADS * WORD, WORD
        )
        return self.calls[sequence].number, position, float(value)
