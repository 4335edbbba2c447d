"""Many steps in one native call: kernels copy each step's inputs in from the caller's arrays, and its results out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benday.ir.graph import Graph, Op
from benday.ir.types import BOOL, INT64, Array, DType, widened
from benday.loops.access import Access, Value
from benday.loops.kernels import build_procedure
from benday.loops.nodes import COPY, Map
from benday.loops.syntax import Function, Procedure
from benday.planning.schedule import Operand

ADD = Function("{0} + {1}")


@dataclass(frozen=True)
class Stream:
    """A contiguous array of the caller's with a row for every `period` steps, and its place in the arena.

    With a `counter`, the row is how far that has advanced, so that a skipped step uses none up.
    """

    rows: Array
    operand: Operand
    period: int = 1
    counter: Array | None = None

    def transfer(self, inwards: bool, summing: bool = False) -> tuple[Procedure, list[bool]]:
        """The kernel, and for each of its operands whether it is the row."""
        inside = self.operand.physical
        row = Access.dense(Value("row", self.rows.dtype), inside.shape)
        total = Access.dense(Value("total", self.rows.dtype), inside.shape)
        reads, write = ([row], inside) if inwards else ([row, inside], total) if summing else ([inside], row)
        node = Map(Op(Graph(), "Copy", {}), reads, [write], ADD if summing else COPY)
        procedure, pointers = build_procedure([node], [write], threads=1)
        return procedure, [pointer is not inside for pointer in pointers]


def sum_dtype(dtype: DType) -> DType:
    return INT64 if dtype == BOOL else widened(dtype)


def cursors_of(streams: Sequence[Stream], first_base: int) -> Array:
    """`struct cursor` of native/driver.c, for each stream."""
    rows = [
        (base, each.rows.ctypes.data, each.rows[0].nbytes, each.period, *_counter(each))
        for base, each in enumerate(streams, first_base)
    ]
    return np.array(rows, np.int64)


def _counter(stream: Stream) -> tuple[int, int]:
    return (0, 0) if stream.counter is None else (stream.counter.ctypes.data, int(stream.counter))
