"""A compiled program as plain data. It holds no address and no op, so it can be run, cached or printed."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from benday.ir.access import dense_strides
from benday.ir.nodes import Failure
from benday.ir.types import UINT8, Array, DType, Shape, Type
from benday.training.step import Feed
from benday.training.step_spec import StateKey

#: The bases that every executable has. Those of its constants, borrowed weights and regions follow.
ARENA, STATE = range(2)


class Place(NamedTuple):
    """Where a tensor lies in a block of memory. Its offset counts bytes, and its strides elements."""

    offset: int
    dtype: DType
    shape: Shape
    strides: Shape

    @staticmethod
    def dense(type: Type, order: Sequence[int] | None = None, offset: int = 0) -> Place:
        return Place(offset, type.dtype, type.shape, dense_strides(type.shape, order))

    @property
    def size(self) -> int:
        """The size of its elements, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> range:
        """The range from its first byte to its last, with any gaps."""
        moves = [
            (extent - 1) * stride * self.dtype.itemsize for extent, stride in zip(self.shape, self.strides, strict=True)
        ]
        low, high = (self.offset + sum(bound(move, 0) for move in moves) for bound in (min, max))
        return range(low, high + self.dtype.itemsize) if self.size else range(0)

    def view(self, block: Array, start: int = 0) -> Array:
        """Return a view of its elements in `block`, an array of bytes that stands for memory from byte `start` on."""
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return np.ndarray(self.shape, self.dtype, block.data, self.offset - start if self.size else 0, strides)


class Borrowed(NamedTuple):
    """Memory that the weight store holds: a frozen weight or a large constant, from `offset` on."""

    name: str
    offset: int = 0
    #: If set, the name of a 16-bit type. A GPU then keeps a copy of the frozen weight that is rounded to that.
    rounded_to: str = ""


class Transfer(NamedTuple):
    """One of the ops of ops/step/transfers.py, with the vectors that it reads and writes."""

    kind: str
    dtype: DType
    source_length: int
    target_length: int
    subject: tuple[Any, ...]


class WeightSpan(NamedTuple):
    """A range of the bytes of a frozen weight."""

    name: str
    start: int
    stop: int


class Window(NamedTuple):
    """Kernels that run one after another, and the mapped weights that they read. See backends/windows.py."""

    launches: list[int]
    spans: list[WeightSpan]  # that are read whole
    partly_read: list[WeightSpan]  # of which each run reads another part: a few rows, or a loop's slice
    looked_up: list[WeightSpan]  # those of them whose rows are read in no order
    resident_bytes: int


@dataclass(frozen=True)
class Executable:
    """A compiled program: its kernels' sources, the commands that run them, and where its tensors lie."""

    #: Each distinct kernel, in the back end's language. The number after them is the host, for `transfers`.
    sources: list[str]
    transfers: list[Transfer]
    #: What runs, in order: see commands.py. It numbers the launches, for `tasks` and `failures`.
    commands: Array
    tasks: list[int]  # zero for a transfer
    is_shared: bool  # whether any kernel or loop has work for a second thread
    failures: dict[int, Failure]

    #: What the commands' bases point at, by base.
    borrowed: dict[int, Borrowed]
    constants: dict[int, Array]  # as bytes
    base_count: int
    state_tensors: dict[StateKey, Place]  # of the state

    #: In the arena. The caller writes the inputs before a run, and reads the results after it.
    inputs: list[tuple[Feed, Place]]
    results: dict[str, Place]

    packed_bytes: int  # the arena's buffers, which its scratch memory follows
    scratch_bytes: int
    scratch_stride: int  # from one thread's scratch memory to the next's
    stored_bytes: int  # of the weight store
    total_bytes: int  # of all those, and the constants
    terms: float  # of the loss, on this rank
    flushes_denormals: bool

    windows: list[Window]
    #: How many fewer bytes of the frozen weights are resident if they stream.
    streamable_bytes: int
    #: Whether they must stream. `stored_bytes` and `total_bytes` then count only the part that is resident.
    streams: bool = False

    def streaming(self) -> Executable:
        """Return the same program with its frozen weights streamed, if that saves memory."""
        if self.streams or not self.streamable_bytes:
            return self
        stored, total = self.stored_bytes - self.streamable_bytes, self.total_bytes - self.streamable_bytes
        return replace(self, stored_bytes=stored, total_bytes=total, streams=True)

    def within(self, limit: int | None) -> Executable:
        """Return the program as it is if it fits the limit, and else with its frozen weights streamed."""
        return self if limit is None or self.total_bytes <= limit else self.streaming()

    @property
    def arena_bytes(self) -> int:
        return self.packed_bytes + self.scratch_bytes

    def to_bytes(self) -> bytes:
        """Serialize it as a safetensors file: the commands, the constants, and the rest as JSON."""
        described = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {"commands": described.pop("commands")} | {
            str(base): array for base, array in described.pop("constants").items()
        }
        listed = {name: list(value.items()) if isinstance(value, dict) else value for name, value in described.items()}
        text = json.dumps(listed, default=lambda value: value.name if isinstance(value, np.dtype) else value.item())
        return safetensors.numpy.save(arrays | {"description": np.frombuffer(text.encode(), UINT8)})

    @staticmethod
    def from_bytes(content: bytes) -> Executable:
        def place(offset: int, dtype: str, shape: list[int], strides: list[int]) -> Place:
            return Place(offset, np.dtype(dtype), tuple(shape), tuple(strides))

        def spans(listed: list[list[Any]]) -> list[WeightSpan]:
            return [WeightSpan(*members) for members in listed]

        arrays = safetensors.numpy.load(content)
        found = json.loads(arrays.pop("description").tobytes())
        found |= {
            "commands": arrays.pop("commands"),
            "constants": {int(base): array for base, array in arrays.items()},
            "transfers": [
                Transfer(kind, np.dtype(dtype), source, target, tuple(subject))
                for kind, dtype, source, target, subject in found["transfers"]
            ],
            "failures": {
                number: Failure(text, tuple(shape), flag) for number, (text, shape, flag) in found["failures"]
            },
            "borrowed": {base: Borrowed(*members) for base, members in found["borrowed"]},
            "windows": [
                Window(launches, spans(whole), spans(partly_read), spans(looked_up), size)
                for launches, whole, partly_read, looked_up, size in found["windows"]
            ],
            "state_tensors": {tuple(key): place(*members) for key, members in found["state_tensors"]},
            "inputs": [(Feed(*feed), place(*members)) for feed, members in found["inputs"]],
            "results": {name: place(*members) for name, members in found["results"]},
        }
        return Executable(**found)
