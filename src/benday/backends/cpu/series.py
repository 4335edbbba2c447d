"""Many steps in one native call: kernels copy each step's inputs in from the caller's arrays, and its results out."""

from collections.abc import Sequence

import numpy as np

from benday.backends.codegen.syntax import Procedure
from benday.backends.cpu.kernels import build_procedure
from benday.backends.cpu.memory import on_host
from benday.backends.cpu.tuning import Tuning
from benday.backends.device import Stream
from benday.backends.executable import ARENA, Place
from benday.backends.store import WeightStore
from benday.ir.access import Access, Value
from benday.ir.graph import Graph, Op
from benday.ir.nodes import COPY, Function, Map
from benday.ir.types import INT64, Array, DType
from benday.training.step_spec import StateKey

ADD = Function("{0} + {1}")


def copying_kernel(
    place: Place, dtype: DType, base: int, inwards: bool, summing: bool = False
) -> tuple[Procedure, list[list[int]]]:
    """Return a kernel that copies between `place` and the caller's array, and the address of each of its operands.

    The caller's row-major array is at `base`.
    """
    inside = Access(Value("inside", place.dtype), place.shape, place.strides)
    row, total = (Access.dense(Value(name, dtype), place.shape) for name in ("row", "total"))
    if inwards:
        reads, write = [row], inside
    elif summing:
        reads, write = [row, inside], total
    else:
        reads, write = [inside], row
    node = Map(Op(Graph(), "Copy", {}), reads, [write], ADD if len(reads) > 1 else COPY)
    procedure, pointers = build_procedure([node], [write], Tuning(threads=1))
    return procedure, [[ARENA, place.offset] if pointer is inside else [base, 0] for pointer in pointers]


def cursors_of(streams: Sequence[Stream], first_base: int, store: WeightStore) -> Array:
    """Return a `struct cursor` of native/driver.c for each stream."""

    def counter(key: StateKey | None) -> tuple[int, int]:
        return (
            (on_host(store.state).address + store.layout.state_tensors[key].offset, int(store.read(key)))
            if key
            else (0, 0)
        )

    rows = [
        (base, stream.rows.ctypes.data, stream.rows[0].nbytes, stream.period, *counter(stream.counter))
        for base, stream in enumerate(streams, first_base)
    ]
    return np.array(rows, INT64)
