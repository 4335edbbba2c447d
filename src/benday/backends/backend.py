"""The compile-time half of the back-end interface: from a schedule to an executable."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from benday.backends.commands import CommandWriter, Launch
from benday.backends.device import Device
from benday.backends.executable import ARENA, Executable, Place
from benday.backends.store import StoreLayout
from benday.backends.windows import most_resident_bytes, windows_of
from benday.ir.graph import Tensor
from benday.ir.nodes import Check
from benday.ir.target import Target
from benday.ir.types import INT64, Array, DType
from benday.planning.schedule import Entry, Operand, Schedule
from benday.training.step import Program


class Backend(ABC):
    """Compiles a schedule into an executable for one kind of machine.

    It needs no device and no compiler, so a plan can be made anywhere. Its fields are part of an executable's cache
    key.
    """

    threads: int
    target: Target
    #: The 16-bit type to which its products round their operands.
    low_precision: DType | None
    #: What has the memory, for messages.
    noun = "the machine"
    #: Whether streaming frozen weights costs less time than recomputing activations does.
    streams_cheaply = True

    @property
    def can_stream(self) -> bool:
        """Whether its kernels read frozen weights in their mapped files, whose pages can be given back."""
        return bool(self.target.weight_slice_bytes)

    @abstractmethod
    def launches(self, entries: Iterable[Entry]) -> Iterator[Launch]:
        """Yield a launch for each of a schedule's kernel entries."""

    def spread(self, loop: Entry, launches: Mapping[Entry, Launch]) -> Launch | None:
        """Return a launch with a task for each iteration of `loop`, or None if they are not to run in parallel.

        The launch's argument is the size of an iteration's workspace.
        """
        return None

    @abstractmethod
    def scratch(self, launches: Sequence[Launch]) -> tuple[int, int]:
        """Return the bytes of scratch memory that the launches need, and the stride between two threads' parts."""

    @abstractmethod
    def open(self) -> Device: ...

    def compile(
        self, program: Program, schedule: Schedule, layout: StoreLayout, constants: Mapping[str, Array]
    ) -> Executable:
        """Return the executable for a schedule.

        `constants` are the model's own arrays, of which the executable borrows the large ones.
        """
        entries = list(schedule.launched())
        kernels = [entry for entry in entries if entry.kind == "kernel"]
        launches = dict(zip(kernels, self.launches(kernels), strict=True))
        loops = (entry for entry in schedule.all_entries() if entry.kind == "repeat")
        spreads = {loop: launch for loop in loops if (launch := self.spread(loop, launches))}
        writer = CommandWriter(launches, spreads, constants, schedule.arena_bytes)
        commands = np.array(writer.commands(schedule, ARENA, []), INT64)
        scratch_bytes, scratch_stride = self.scratch([*launches.values(), *spreads.values()])
        fed = zip(program.feeds, program.graph.inputs, schedule.inputs, strict=True)
        results = zip(program.results, program.graph.outputs, schedule.results, strict=False)  # checks follow them
        arena_bytes = schedule.arena_bytes + scratch_bytes
        windows = windows_of(schedule, layout.mapped, self.target.weight_slice_bytes) if self.can_stream else []
        return Executable(
            sources=list(writer.sources),
            transfers=writer.transfers,
            commands=commands,
            tasks=[launches[entry].tasks if entry in launches else 0 for entry in entries],
            is_shared=any(launch.tasks > 1 for launch in (*launches.values(), *spreads.values())),
            failures={n: node.failure for n, entry in enumerate(entries) if isinstance(node := entry.nodes[0], Check)},
            borrowed=writer.borrowed,
            constants=writer.constants,
            base_count=writer.base_count,
            state_tensors=layout.state_tensors,
            inputs=[(feed, _place(tensor, operand)) for feed, tensor, operand in fed if not feed.is_stored],
            results={name: _place(tensor, operand) for name, tensor, operand in results},
            packed_bytes=schedule.arena_bytes,
            scratch_bytes=scratch_bytes,
            scratch_stride=scratch_stride,
            stored_bytes=layout.total_bytes,
            total_bytes=layout.total_bytes + arena_bytes + sum(buffer.size for buffer in schedule.constants()),
            terms=program.terms,
            flushes_denormals=program.has_gradients,
            windows=windows,
            streamable_bytes=max(layout.mapped_bytes - most_resident_bytes(windows), 0) if self.can_stream else 0,
        )


def _place(tensor: Tensor, operand: Operand | None) -> Place:
    """Return where a tensor lies in the arena. An empty tensor has no operand."""
    if operand is None:
        return Place.dense(tensor.type)
    return Place(operand.byte_offset, operand.physical.value.dtype, operand.physical.shape, operand.physical.strides)
