"""Splits attention masks by their diagonals, without ever computing a matrix of queries by keys.

Diagonal d of such a matrix holds the elements whose key's position exceeds their query's by d. Exporters build masks
from two kinds of part: comparisons of positions, which are constant along each diagonal, and vectors such as the
padding. So on each of a few runs of diagonals (the past and the future, say), a mask follows from the vectors alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from benday.ir.graph import Graph, Op, Tensor, ancestors, evaluate, run_reference
from benday.ir.types import BOOL, Array, is_float, without_repeats
from benday.ops.arrays.elementwise import Elementwise
from benday.ops.compose import expand, reshape

#: No tensor with more elements is computed at compile time.
LARGEST_EVALUATED = 1 << 24
#: A window has three runs. A matrix with more, such as a relative position bias, is left whole.
MOST_RUNS = 3
#: float32 adds and subtracts whole numbers below this exactly.
LARGEST_EXACT_POSITION = 1 << 23
#: The result of each depends only on the difference between its operands.
DIFFERENCES = ("Sub", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


class _Known(NamedTuple):
    """A matrix of constants that varies along one direction, with one value for each step along that."""

    along: Literal["nothing", "queries", "keys", "diagonals"]
    values: Array


def _evaluated(tensor: Tensor) -> Array | None:
    """Return the value of a tensor that follows from constants alone, unless that would take much memory."""
    if tensor.value is not None:
        return tensor.value
    involved = [tensor, *(operand for op in ancestors([tensor]) for operand in op.inputs)]
    if all(x.size <= LARGEST_EVALUATED and (x.producer or x.value is not None) for x in involved):
        return evaluate([tensor], {})[0]
    return None


def _classified(array: Array) -> _Known | None:
    array = np.atleast_2d(without_repeats(array))
    matrix = array[(0,) * (array.ndim - 2)]
    if array.size > matrix.size and not np.all(array == matrix):
        return None
    rows, columns = matrix.shape
    if rows == 1 or columns == 1:
        return _Known("queries" if rows > 1 else "keys" if columns > 1 else "nothing", matrix.reshape(-1))
    if np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return _Known("diagonals", np.concatenate([matrix[:0:-1, 0], matrix[0]]))
    return None


def _step(positions: Array) -> int | None:
    """Return the common difference of evenly spaced whole numbers."""
    if positions.dtype == BOOL or (is_float(positions.dtype) and positions.dtype.itemsize < 4):
        return None
    if not np.all((np.abs(positions) < LARGEST_EXACT_POSITION) & (positions == np.trunc(positions))):
        return None
    steps = np.diff(positions.astype(np.int64))
    return int(steps[0]) if np.all(steps == steps[0]) else None


def _changes(values: Array) -> list[int]:
    return [int(index) + 1 for index in np.flatnonzero(values[1:] != values[:-1])]


class DiagonalSplit:
    """The runs of diagonals of some tensors that broadcast against [..., rows, columns], with rows and columns > 1."""

    def __init__(self, graph: Graph, tensors: Sequence[Tensor], rows: int, columns: int) -> None:
        self._graph, self._rows, self._columns = graph, rows, columns
        self._known: dict[Tensor, _Known | None] = {}
        self._scalars: dict[object, Tensor] = {}
        self._emitted: dict[object, Tensor] = {}
        ops = ancestors(tensors, within=self._is_transparent)
        for op in ops:
            self._known[op.output] = self._known_result(op)
        #: The ops that mix diagonals with vectors or data, and so are emitted again for each run.
        self._mixing = [op for op in ops if not self._by_diagonal(op.output)]
        starts = {0, rows + columns - 1}
        for tensor in (*tensors, *(operand for op in self._mixing for operand in op.inputs)):
            if known := self._by_diagonal(tensor):
                starts.update(_changes(known.values))
        self.runs = [range(start + 1 - rows, stop + 1 - rows) for start, stop in pairwise(sorted(starts))]

    def is_matrix(self, tensor: Tensor) -> bool:
        return tensor.shape[-2:] == (self._rows, self._columns)

    def _is_transparent(self, op: Op) -> bool:
        """Return whether each element of the op's matrix comes from operand elements for the same query and key."""
        if op.priorities or not self.is_matrix(op.output):
            return False
        if op.type == "Reshape":
            return self.is_matrix(op.inputs[0])
        return op.type == "Expand" or isinstance(op.definition, Elementwise)

    def _known_of(self, tensor: Tensor) -> _Known | None:
        if tensor not in self._known:
            array = _evaluated(tensor)
            self._known[tensor] = None if array is None else _classified(array)
        return self._known[tensor]

    def _by_diagonal(self, tensor: Tensor) -> _Known | None:
        known = self._known_of(tensor) if self.is_matrix(tensor) else None
        is_simple = known and known.along in ("nothing", "diagonals") and len(_changes(known.values)) < MOST_RUNS
        return known if is_simple else None

    def _known_result(self, op: Op) -> _Known | None:
        operands = [known for known in map(self._known_of, op.inputs) if known]
        if len(operands) < len(op.inputs):
            return None
        if op.definition.is_view:
            return operands[0]
        varying = [operand for operand in operands if operand.along != "nothing"] or operands
        directions = {operand.along for operand in varying}
        if len(directions) == 1:
            return _Known(varying[0].along, run_reference(op, [operand.values for operand in operands])[0])
        if directions != {"queries", "keys"} or op.type not in (*DIFFERENCES, "Add"):
            return None
        first, second = (_step(operand.values) for operand in operands)
        if first is None or second != (-first if op.type == "Add" else first):
            return None
        # Each diagonal begins in the first column or the first row.
        diagonals = np.arange(1 - self._rows, self._columns)
        edges = [x.values[np.maximum(diagonals if x.along == "keys" else -diagonals, 0)] for x in operands]
        return _Known("diagonals", run_reference(op, edges)[0])

    def on_run(self, run: range, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return tensors that broadcast to the given ones on that run. Equal expressions give the same tensor."""
        rebuilt: dict[Tensor, Tensor] = {}

        def part_of(tensor: Tensor) -> Tensor:
            if known := self._by_diagonal(tensor):
                index = run.start + self._rows - 1 if known.along == "diagonals" else 0
                return self._shared(self._graph.constant(known.values[index]))
            return rebuilt.get(tensor) or self._shared(tensor)

        for op in self._mixing:
            rebuilt[op.output] = self._with_operands(op, list(map(part_of, op.inputs)))
        return {name: part_of(tensor) for name, tensor in tensors.items()}

    def _shared(self, tensor: Tensor) -> Tensor:
        """Return a constant without its repeats, and always the same scalar for the same number."""
        if tensor.value is None:
            return tensor
        distinct = without_repeats(tensor.value)
        if distinct.size == 1:
            key = tensor.dtype, distinct.tobytes()
            return self._scalars.setdefault(key, self._graph.constant(distinct.reshape(())))
        if distinct.size < tensor.size:
            return self._emitted.setdefault(tensor, self._graph.constant(distinct))
        return tensor

    def _with_operands(self, op: Op, operands: list[Tensor]) -> Tensor:
        if op.type == "Expand":
            return operands[0]
        if operands == op.inputs:
            return op.output
        key = op, *operands
        if key not in self._emitted:
            if op.type == "Reshape":
                result = _with_leading_axes(operands[0], op)
            else:
                result = _shortcut(op.type, operands) or self._graph.emit(op.type, *operands, **op.attributes)
            self._emitted[key] = self._shared(result)
        return self._emitted[key]


def _with_leading_axes(part: Tensor, reshaping: Op) -> Tensor:
    """Apply a reshape of a matrix's leading axes to a tensor that only broadcasts to that matrix."""
    last = part.shape[-2:]
    if part.size == math.prod(last):
        return reshape(part, last)
    before, after = reshaping.inputs[0].shape[:-2], reshaping.output.shape[:-2]
    return reshape(expand(part, (*before, *last)), (*after, *last))


def _shortcut(op_type: str, operands: list[Tensor]) -> Tensor | None:
    """Return the operand that is the result whatever the others hold, if there is one."""
    if op_type == "Where":
        condition, yes, no = operands
        if condition.uniform_value is not None:
            return yes if condition.uniform_value else no
        return yes if yes is no else None
    if op_type in ("And", "Or") and operands[0].dtype == BOOL:
        absorbing, neutral = float(op_type == "Or"), float(op_type == "And")
    elif op_type == "Add":
        absorbing, neutral = -math.inf, 0
    else:
        return None
    for own, other in (operands, operands[::-1]):
        if own.uniform_value in (absorbing, neutral):
            return own if own.uniform_value == absorbing else other
    return None
