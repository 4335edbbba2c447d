"""An executable's launches at fixed addresses, captured as graphs: one for a step, or one between two transfers."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from benday.backends.cuda.cublas import Matmul, alignment_of, matmul_for
from benday.backends.cuda.driver import Graph
from benday.backends.cuda.lane import Lane
from benday.backends.cuda.library import LIBRARY_POINTERS, layouts_in
from benday.backends.cuda.memory import CardMemory
from benday.backends.cuda.nvrtc import functions_of
from benday.backends.cuda.unrolling import OPENING_SOURCES, Call, Unrolled
from benday.backends.cuda.writer import CHECKING_THREADS, POSITION_BITS, THREADS
from benday.backends.executable import Executable
from benday.ir.types import FLOAT64, INT64

WORD = 8


class Recording:
    """The CUDA graphs of an executable. The card must be current for all its methods."""

    def __init__(self, executable: Executable, lane: Lane, bases: list[int]) -> None:
        self._executable, self._lane, self._functions = executable, lane, functions_of(lane.card)
        unrolled = Unrolled(executable.commands.tolist(), bases)
        self.calls, self._gate_bytes = unrolled.calls, unrolled.gate_words * WORD
        self._status = CardMemory(lane.card, CHECKING_THREADS * WORD + self._gate_bytes)
        self.fault_address = self._status.address + CHECKING_THREADS * WORD
        self._sources = [*executable.sources, *OPENING_SOURCES]
        self._matmuls = [None if self.is_for_host(call) else self._matmul(call) for call in self.calls]
        own = (call for call, matmul in zip(self.calls, self._matmuls, strict=True) if not matmul)
        self._functions.load({self._sources[call.source] for call in own if not self.is_for_host(call)}, lane.threads)
        #: Each graph, and the calls to the host that follow it.
        self.segments: list[tuple[Graph, list[Call]]] = []
        ends = [sequence for sequence, call in enumerate(self.calls) if self.is_for_host(call)]
        for before, end in pairwise([-1, *ends, len(self.calls)]):
            if end > before + 1 or not self.segments:
                graph = lane.card.capture(lane.main.handle, partial(self.enqueue, range(before + 1, end)))
                self.segments.append((graph, []))
            self.segments[-1][1].extend(self.calls[end : end + 1])

    def is_for_host(self, call: Call) -> bool:
        return call.source >= len(self._executable.sources)

    def _matmul(self, call: Call) -> Matmul | None:
        if not call.words[1]:
            return None
        layouts = tuple(layouts_in(call.words[2 : 2 + call.words[1]]))
        matmul = matmul_for(self._lane.card, layouts, tuple(map(alignment_of, call.addresses[:3])))
        return matmul if matmul.is_supported else None

    def open_gates(self) -> None:
        self._lane.main.clear(self.fault_address, self._gate_bytes)

    def enqueue(self, sequences: range) -> None:
        if not sequences.start:
            self.open_gates()
        for sequence in sequences:
            if matmul := self._matmuls[sequence]:
                matmul.enqueue(self.calls[sequence].addresses[:LIBRARY_POINTERS], self._lane.main.handle)
            else:
                self._launch(self.calls[sequence], sequence)

    def _launch(self, call: Call, sequence: int) -> None:
        shared_bytes, skipped, *words = call.words
        addresses: Sequence[int] = call.addresses[LIBRARY_POINTERS if skipped else 0 :]
        parameters = np.array([self.fault_address, *call.gate, sequence, *addresses, *words[skipped:]], INT64)
        pointers = np.array([parameters.ctypes.data], np.uintp)  # to a kernel's one parameter, which the call copies
        function, sizes = self._functions.loaded[self._sources[call.source]], (call.blocks, 1, 1, THREADS, 1, 1)
        self._lane.card.call(
            "cuLaunchKernel", function, *sizes, shared_bytes, self._lane.main.handle, pointers.ctypes.data, 0
        )

    def fault(self, word: int) -> tuple[int, int, float]:
        """Return the launch, the position and the value of the failed check that left this word."""
        sequence, position = divmod(~word % 2**64, 1 << POSITION_BITS)
        value = np.empty((), FLOAT64)
        self._lane.main.copy_now(
            "DtoH", value.ctypes.data, self._status.address + position % CHECKING_THREADS * WORD, WORD
        )
        return self.calls[sequence].number, position, float(value)
