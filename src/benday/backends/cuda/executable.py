"""An executable on a card. A step is a copy in, one graph and a copy out, and the host waits once, at its end.

Transfers and streamed weights cut it into several graphs, between which the host waits too.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.commands import START
from benday.backends.cuda.lane import Lane
from benday.backends.cuda.memory import CardMemory, Mirror, on_card
from benday.backends.cuda.recording import WORD, Recording
from benday.backends.cuda.streaming import StreamedWeights, WeightStream, unplaced_calls
from benday.backends.cuda.unrolling import Call, Unrolled
from benday.backends.cuda.weights import Copy, bases_of
from benday.backends.device import Allocation, Host, LoadedExecutable, Stream, in_series
from benday.backends.executable import ARENA, STATE, Executable
from benday.backends.store import WeightStore
from benday.base.interrupts import to_its_end
from benday.ir.types import UINT64, Array
from benday.training.step_spec import StateKey

FAULT_BYTES = 16  # keeps what follows aligned


class Staged(NamedTuple):
    """Views of the page-locked memory through which an executable's inputs, results and fault word pass."""

    block: Array
    fault: Array
    inputs_address: int
    inputs: list[Array]
    results_address: int
    results: list[Array]


class CudaExecutable(LoadedExecutable):
    """An executable that is loaded on a GPU, and runs as captured CUDA graphs."""

    def __init__(self, executable: Executable, lane: Lane) -> None:
        self.executable, self._lane = executable, lane
        self._targets: dict[int, Array] = {}  # of the transfers under way
        self._constants = {base: lane.copy_of(array) for base, array in executable.constants.items()}
        self._inputs, self._results = (
            Mirror([place for _, place in executable.inputs]),
            Mirror([*executable.results.values()]),
        )
        self._recorded: tuple[object, Recording] | None = None
        self._stream: WeightStream | None = None
        self._staged: Staged | None = None

    def _recording(self, arena: CardMemory, store: WeightStore) -> Recording:
        """Return the captured graphs.

        They hold addresses, so they are captured again once the arena or a weight has moved.
        """
        if not self._recorded or self._recorded[0] != self._placement(arena, store):
            self._recorded = None
            recording = self._record(arena, store)
            self._recorded = self._placement(arena, store), recording
        return self._recorded[1]

    def _placement(self, arena: CardMemory, store: WeightStore) -> object:
        region = self._lane.region
        return arena.address, store.version, store.streams, self._lane.weights.version, region.address, region.size

    def _record(self, arena: CardMemory, store: WeightStore) -> Recording:
        executable, lane = self.executable, self._lane
        assert store.layout.state_tensors == executable.state_tensors
        copies = dict.fromkeys(map(Copy.of, executable.borrowed.values()))
        streamed = StreamedWeights(
            {copy: copy.size(store.layout, store.constants) for copy in copies} if store.streams else {}
        )
        if streamed.sizes:  # first, since the copies on the card may have to make room
            lane.grow_region(streamed.region_bytes(unplaced_calls(executable, streamed)))
        resident = lane.weights.addresses([copy for copy in copies if copy not in streamed.sizes], store)
        bases = bases_of(executable, resident | streamed.addresses)
        bases[ARENA], bases[STATE] = arena.address, on_card(store.state).address
        for base, memory in self._constants.items():
            bases[base] = memory.address
        unrolled = Unrolled(executable.commands.tolist(), bases)
        calls, windows, self._stream = unrolled.calls, [], None
        if streamed.sizes:
            windows = streamed.windows(calls, range(lane.region.address, lane.region.address + lane.region.size))
            calls = streamed.placed(calls, windows)
            contents = {copy: lane.streamed_content(copy, store) for copy in streamed.sizes}
            self._stream = WeightStream(windows, contents, lane.main, lane.ahead)
        return Recording(executable, lane, calls, unrolled.gate_words, windows)

    def _staging(self) -> Staged:
        middle = FAULT_BYTES + self._inputs.size
        block = self._lane.staging(middle + self._results.size)
        if not self._staged or self._staged.block is not block:
            inputs, results = self._inputs.views(block[FAULT_BYTES:]), self._results.views(block[middle:])
            address = block.ctypes.data
            self._staged = Staged(
                block, block[:WORD].view(UINT64), address + FAULT_BYTES, inputs, address + middle, results
            )
        return self._staged

    def run(
        self,
        arena: Allocation,
        store: WeightStore,
        host: Host,
        inputs: Sequence[ArrayLike],
        seconds: Array | None = None,
    ) -> dict[str, Array]:
        memory = on_card(arena)
        with self._lane.card.current():
            recording, staged = self._recording(memory, store), self._staging()
            for view, array in zip(staged.inputs, inputs, strict=True):
                view[...] = array
            self._step(recording, memory, staged, host, ("HtoD", staged.inputs_address), seconds=seconds)
        return {name: view.copy() for name, view in zip(self.executable.results, staged.results, strict=True)}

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
        """Run many steps. During each, the next one's inputs go to the other of two buffers on the card."""
        memory, lane, size = on_card(arena), self._lane, self._inputs.size
        counters = {stream.counter for stream in inputs if stream.counter}
        starts = {key: int(store.read(key)) for key in counters}

        def send(step: int, counts: dict[StateKey, int]) -> None:
            for view, stream in zip((view for view in staged.inputs if view.size), inputs, strict=True):
                view[...] = stream.rows[(counts[stream.counter] if stream.counter else step) // stream.period]
            lane.ahead.copy_now("HtoD", waiting.address + step % 2 * size, staged.inputs_address, size)

        with lane.card.current():
            recording, staged = self._recording(memory, store), self._staging()
            waiting = CardMemory(lane.card, 2 * size)
            sent = None
            for step in range(steps):
                counts = {key: int(store.read(key)) - start for key, start in starts.items()}
                if counts != sent:  # in the first step, and after one that was skipped
                    send(step, counts)
                sent = {key: count + 1 for key, count in counts.items()}
                meanwhile = partial(send, step + 1, sent) if step + 1 < steps else None
                source = "DtoD", waiting.address + step % 2 * size
                self._step(recording, memory, staged, host, source, meanwhile, in_series(step, steps))
                for view, result in zip((view for view in staged.results if view.size), results, strict=True):
                    row = result.rows[step // result.period, ...]
                    row[...] = row + view if summing else view

    def _step(
        self,
        recording: Recording,
        arena: CardMemory,
        staged: Staged,
        host: Host,
        source: tuple[str, int],
        meanwhile: Callable[[], None] | None = None,
        context: str = "",
        seconds: Array | None = None,
    ) -> None:
        main, (direction, address) = self._lane.main, source
        check = partial(self._check, recording, staged, context)
        if self._stream:
            self._stream.reset()
        try:
            for there, here, size in self._inputs.pieces:
                main.copy(direction, arena.address + there, address + here, size)
            if seconds is not None:
                self._run_one_by_one(recording, host, check, seconds)
            elif len(recording.segments) > 1 or self.executable.transfers:
                to_its_end(partial(self._run_segments, recording, host, check))
            else:
                self._run_segments(recording, host, check)
            for there, here, size in self._results.pieces:
                main.copy("DtoH", staged.results_address + here, arena.address + there, size)
            if meanwhile:
                meanwhile()
        except BaseException:
            main.wait()  # nothing may be under way once its memory can be reused
            raise
        check()

    def _check(self, recording: Recording, staged: Staged, context: str) -> None:
        """Wait for all work that has been started, and raise the error of a failed check."""
        self._lane.main.copy_now("DtoH", staged.fault.ctypes.data, recording.fault_address, WORD)
        if word := int(staged.fault[0]):
            raise self.error_of(*recording.fault(word), context)

    def _run_segments(self, recording: Recording, host: Host, check: Callable[[], None]) -> None:
        with self._lane.card.current():
            for segment in recording.segments:
                if self._stream and segment.window:
                    self._stream.bring(segment.window)
                self._lane.card.call("cuGraphLaunch", segment.graph.handle, self._lane.main.handle)
                if self._stream and segment.window:
                    self._stream.read_ahead(segment.window)
                if segment.host_calls:
                    check()
                for call in segment.host_calls:
                    self._call_host(host, call)

    def _run_one_by_one(self, recording: Recording, host: Host, check: Callable[[], None], seconds: Array) -> None:
        """Run each call as a launch of its own, and add up its time."""
        kernels = (sequence for sequence, call in enumerate(recording.calls) if not recording.is_for_host(call))
        launches = recording.launches_of([range(sequence, sequence + 1) for sequence in kernels])
        recording.open_gates()
        for sequence, call in enumerate(recording.calls):
            check()
            if self._stream and sequence in recording.windows:
                self._stream.bring(recording.windows[sequence])
            start = time.perf_counter()
            if recording.is_for_host(call):
                self._call_host(host, call)
            else:
                recording.enqueue({sequence: launches[sequence]})
            self._lane.main.wait()
            if call.number >= 0:
                seconds[call.number] += time.perf_counter() - start

    def _call_host(self, host: Host, call: Call) -> None:
        """Start a transfer or wait for it. Its vectors pass through the host's memory."""
        assert not call.gate[0]
        (number, stage), copy = call.words, self._lane.main.copy_now
        _, dtype, source_length, target_length, _ = self.executable.transfers[number]
        if stage == START:
            source = np.empty(source_length, dtype)
            is_in_place = source_length == target_length and call.addresses[0] == call.addresses[1]
            self._targets[number] = source if is_in_place else np.empty(target_length, dtype)
            copy("DtoH", source.ctypes.data, call.addresses[0], source.nbytes)
            host.start(number, source, self._targets[number])
        else:
            host.wait(number)
            target = self._targets.pop(number)
            copy("HtoD", call.addresses[1], target.ctypes.data, target.nbytes)
