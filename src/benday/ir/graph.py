"""Tensors, ops and graphs. Every edit takes time in proportion to the uses it touches."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from benday.ir.definition import DEFINITIONS, Attributes, Definition
from benday.ir.types import Array, DType, Shape, Type, check_shape, without_repeats

Phase = Literal["forward", "backward", "update"]
Context = Literal["micro_batch", "update"]

#: Results with more elements than this are computed by a kernel, so that folding never makes a large constant.
FOLDING_LIMIT = 1 << 14
LARGEST_FOLDED_OPERAND = 1 << 22

_numbers = itertools.count()
_uses = attrgetter("uses")
_position = attrgetter("scope.position")


class Scope(NamedTuple):
    """What an op inherits from the op that it replaces or differentiates."""

    name: str = ""  # the user's node
    phase: Phase = "forward"
    context: Context = "micro_batch"
    position: int | None = None  # where it stands in the natural order; by default, where it was made


class Tensor:
    """An immutable value: a graph input, a constant, or one output of an op."""

    __slots__ = (
        "dtype",
        "graph",
        "is_frozen",
        "is_parameter",
        "is_requested",
        "names",
        "needs_gradient",
        "number",
        "producer",
        "rank",
        "shape",
        "size",
        "stored_as",
        "uses",
        "value",
        "wrapper",
    )
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators below

    def __init__(self, graph: Graph, type: Type, producer: Op | None = None, value: Array | None = None) -> None:
        self.graph = graph
        self.shape: Shape = type.shape
        self.dtype: DType = type.dtype
        self.rank, self.size = len(type.shape), math.prod(type.shape)
        self.producer = producer
        self.value = value
        self.names: list[str] = []  # several, once a rewrite has merged equal tensors
        self.uses: dict[tuple[Op, int], None] = {}
        self.is_parameter = False
        self.is_frozen = False  # a frozen or gathered weight. What follows from those alone is not kept
        self.needs_gradient = False  # autodiff will be asked for it
        self.stored_as: DType | None = None  # a 16-bit type that its elements are rounded to, and kept in
        self.is_requested = False  # the caller gets it back
        self.wrapper: object = None  # what users' patterns see of it
        self.number = next(_numbers)

    @property
    def name(self) -> str:
        if self.names:
            return self.names[0]
        return f"{self.producer.name}:{self.producer.type}".lstrip(":") if self.producer else "constant"

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def consumers(self) -> list[Op]:
        return list(dict.fromkeys(op for op, _ in self.uses if op is not self.graph.sink))

    @property
    def root(self) -> Tensor:
        """The tensor that this one is a view of, or else itself."""
        tensor = self
        while tensor.producer and tensor.producer.definition.is_view:
            tensor = tensor.producer.inputs[0]
        return tensor

    @property
    def uniform_value(self) -> Any:
        """The one number that a scalar or broadcast constant holds, else None."""
        if self.value is None:
            return None
        distinct = without_repeats(self.value) if self.rank else self.value
        return distinct.item() if distinct.size == 1 else None

    def inherit(self, old: Tensor) -> None:
        """Take on what is known about a tensor that this one replaces."""
        self.is_requested |= old.is_requested
        self.stored_as = self.stored_as or old.stored_as

    def stand_for(self, outer: Tensor) -> None:
        """Mark this input of a region as the same kind of weight as `outer`."""
        self.is_parameter, self.is_frozen = outer.is_parameter, outer.is_frozen

    def like(self, value: TensorLike) -> Tensor:
        """Return `value` as a tensor: a number becomes a constant of this tensor's element type."""
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def apply(self, type: str, *others: TensorLike, **attributes: Any) -> Tensor:
        return self.graph.emit(type, self, *map(self.like, others), **attributes)

    def __add__(self, other: TensorLike) -> Tensor:
        return self.apply("Add", other)

    def __radd__(self, other: float) -> Tensor:
        return self.like(other) + self

    def __sub__(self, other: TensorLike) -> Tensor:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Tensor:
        return self.like(other) - self

    def __mul__(self, other: TensorLike) -> Tensor:
        return self.apply("Mul", other)

    def __rmul__(self, other: float) -> Tensor:
        return self.like(other) * self

    def __truediv__(self, other: TensorLike) -> Tensor:
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Tensor:
        return self.like(other) / self

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __repr__(self) -> str:
        return f"<{self.name}: {self.type}>"


TensorLike = Tensor | float


class Op:
    """One operation in a graph: its type and attributes, and the tensors that it reads and produces."""

    __slots__ = (
        "attributes",
        "graph",
        "inputs",
        "number",
        "outputs",
        "priorities",
        "scope",
        "source",
        "type",
        "wrapper",
    )

    def __init__(self, graph: Graph, type: str, attributes: Attributes) -> None:
        self.graph = graph
        self.type = type
        self.attributes = attributes
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.number = next(_numbers)
        self.scope = graph.scope if graph.scope.position is not None else Scope(*graph.scope[:3], self.number)
        self.priorities: dict[str, float] = {}  # the user's priorities for in-place variants
        self.wrapper: object = None
        self.source: Op = self  # the op that the user knows, once this one has come out of its decomposition

    @property
    def definition(self) -> Definition:
        return DEFINITIONS[self.type]

    @property
    def name(self) -> str:
        return self.scope.name

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def regions(self) -> list[Graph]:
        if not self.attributes:
            return []
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def connect(self, tensor: Tensor) -> None:
        tensor.uses[self, len(self.inputs)] = None
        self.inputs.append(tensor)
        self.graph._order = None

    def set_input(self, index: int, tensor: Tensor) -> None:
        del self.inputs[index].uses[self, index]
        self.inputs[index], self.graph._order = tensor, None
        tensor.uses[self, index] = None

    def __repr__(self) -> str:
        return f"{self.type} {self.name!r}" if self.name else self.type


class Graph:
    """A set of ops between inputs and outputs. As the region of a control-flow op it captures nothing."""

    def __init__(self, scope: Scope | None = None) -> None:
        self.scope = scope._replace(position=None) if scope else Scope()
        self.inputs: list[Tensor] = []
        self.ops: dict[Op, None] = {}  # in the order in which they were made
        self._order: list[Op] | None = None  # of `ordered`, until the next edit
        self.sink = Op(self, "Return", {})  # reads the outputs, so that they are rewired like any other use

    @property
    def outputs(self) -> list[Tensor]:
        return self.sink.inputs

    def add_input(self, type: Type, name: str = "") -> Tensor:
        tensor = Tensor(self, type)
        tensor.names = [name] if name else []
        self.inputs.append(tensor)
        return tensor

    def add_outputs(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.sink.connect(tensor)

    def take_outputs(self) -> list[Tensor]:
        """Remove all outputs from the graph, and return them."""
        outputs, self.sink.inputs = self.outputs, []
        for index, tensor in enumerate(outputs):
            del tensor.uses[self.sink, index]
        return outputs

    def keep_outputs(self, positions: Iterable[int]) -> None:
        """Drop the other outputs, and the ops that only they needed."""
        outputs = self.take_outputs()
        self.add_outputs(outputs[position] for position in positions)
        self.prune()

    def constant(self, value: Any, dtype: DType | None = None) -> Tensor:
        with np.errstate(all="ignore"):
            array = np.asarray(value, dtype)
        return Tensor(self, Type(array.shape, array.dtype), value=array)

    def emit(self, type: str, /, *inputs: Tensor, **attributes: Any) -> Tensor:
        return self.emit_all(type, inputs, attributes)[0]

    def emit_all(self, type: str, inputs: Sequence[Tensor], attributes: Attributes) -> list[Tensor]:
        """Add an op and return its outputs, which are constants if they are cheap to work out now."""
        op = self.add_op(type, inputs, attributes)
        if not op.outputs or not self.is_foldable(op):
            return op.outputs
        self.remove(op)
        return [self.constant(array) for array in run_reference(op, [_value(tensor) for tensor in inputs])]

    def add_op(self, type: str, inputs: Sequence[Tensor], attributes: Attributes) -> Op:
        types = DEFINITIONS[type].infer(inputs, attributes)
        op = Op(self, type, attributes)
        for output_type in types:
            check_shape(output_type.shape)
            op.outputs.append(Tensor(self, output_type, op))
        for tensor in inputs:
            op.connect(tensor)
        self.ops[op], self._order = None, None
        return op

    @staticmethod
    def mark() -> int:
        """Return a mark of the present moment, for `ops_since`."""
        return next(_numbers)

    def ops_since(self, mark: int) -> list[Op]:
        """Return the ops made after `mark`, newest first."""
        made = []
        for op in reversed(self.ops):
            if op.number <= mark:
                break
            made.append(op)
        return made

    @staticmethod
    def is_foldable(op: Op) -> bool:
        for tensor in op.inputs:
            if tensor.value is None:
                return False
        if not op.inputs or op.regions:
            return False
        if op.definition.folds_for_free(op):
            return True
        is_small = op.definition.can_fold and all(tensor.size <= FOLDING_LIMIT for tensor in op.outputs)
        return is_small and all(tensor.size <= LARGEST_FOLDED_OPERAND for tensor in op.inputs)

    @contextmanager
    def scoped(self, scope: Scope | None = None, **changes: Any) -> Iterator[None]:
        """Give the ops made inside the block `scope`, or else the present one, with `changes` applied."""
        previous = self.scope
        self.scope = (scope or previous)._replace(**changes) if changes else scope or previous
        try:
            yield
        finally:
            self.scope = previous

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Make the readers of `old` read `new`, which also takes over its names."""
        if old is not new:
            for op, index in list(old.uses):
                op.set_input(index, new)
            new.names += old.names
            new.inherit(old)

    def remove(self, op: Op) -> None:
        """Detach an op. It keeps its list of inputs, for those who explain what became of it."""
        for index, tensor in enumerate(op.inputs):
            del tensor.uses[op, index]
        del self.ops[op]
        self._order = None

    def prune(self, candidates: Iterable[Op] | None = None) -> None:
        """Remove those of `candidates` (by default all ops) that nothing reads, and what only they read."""
        pending = list(self.ops if candidates is None else candidates)
        while pending:
            op = pending.pop()
            if op in self.ops and not any(map(_uses, op.outputs)) and not op.definition.has_effect:
                self.remove(op)
                pending += [tensor.producer for tensor in op.inputs if tensor.producer]

    def ordered(self) -> list[Op]:
        """Return the ops in a topological order, as near to the natural one as their edges allow."""
        if self._order is None:
            self._order = _topological(sorted(self.ops, key=_position))
        return list(self._order)

    def inline(self, region: Graph, arguments: Sequence[Tensor], faithfully: bool = False) -> list[Tensor]:
        """Copy the ops of `region` into this graph, reading `arguments`, and return its outputs.

        The copies take the present scope, unless they are `faithfully` made, with their own phases and names.
        """
        copies = dict(zip(region.inputs, arguments, strict=True))

        def copy_of(tensor: Tensor) -> Tensor:
            return copies[tensor] if tensor.value is None else self.constant(tensor.value)

        for op in region.ordered():
            attributes = {
                key: value.clone(self.scope, faithfully) if isinstance(value, Graph) else value
                for key, value in op.attributes.items()
            }
            with self.scoped(op.scope._replace(position=None) if faithfully else None, name=op.name):
                outputs = self.emit_all(op.type, [copy_of(tensor) for tensor in op.inputs], attributes)
            for old, new in zip(op.outputs, outputs, strict=True):
                copies[old] = new
                if faithfully and new.producer:
                    new.names, new.producer.priorities = list(old.names), op.priorities
                    new.inherit(old)
        return [copy_of(tensor) for tensor in region.outputs]

    def clone(self, scope: Scope, faithfully: bool) -> Graph:
        copy = Graph(scope)
        copy.add_outputs(copy.inline(self, [copy.add_input(tensor.type) for tensor in self.inputs], faithfully))
        return copy

    def with_regions(self) -> list[Graph]:
        """Return this graph and all the regions below it."""
        graphs = [self]
        for graph in graphs:
            graphs += [region for op in graph.ops for region in op.regions]
        return graphs


def _topological(natural: Sequence[Op]) -> list[Op]:
    """Return the ops in that order, but with each held back until its producers have come."""
    order: dict[Op | None, None] = {None: None}  # inputs and constants have that producer
    blocked: dict[Op | None, list[int]] = {}  # the places of those held back, by a producer that they wait for
    released: list[int] = []
    for first in range(len(natural)):
        released.append(first)
        while released:
            op = natural[place := heapq.heappop(released)]
            for tensor in op.inputs:
                if tensor.producer not in order:
                    blocked.setdefault(tensor.producer, []).append(place)
                    break
            else:
                order[op] = None
                for waiting in blocked.pop(op, ()):
                    heapq.heappush(released, waiting)
    return list(filter(None, order))


def _value(tensor: Tensor) -> Array:
    assert tensor.value is not None
    return tensor.value


def run_reference(op: Op, arrays: Sequence[Array]) -> list[Array]:
    """Compute the op's outputs, by its NumPy reference or that of its decomposition."""
    with np.errstate(all="ignore"):
        results = op.definition.reference(op, arrays)
        if results is None:
            scratch = Graph()
            twin = scratch.add_op(op.type, [scratch.constant(array) for array in arrays], op.attributes)
            parts = op.definition.decompose(twin)
            assert parts is not None, f"{op.type} has neither a reference nor a decomposition"
            results = evaluate(parts, {})
        return [np.asarray(array).astype(out.dtype, copy=False) for array, out in zip(results, op.outputs, strict=True)]


def ancestors(tensors: Iterable[Tensor], within: Callable[[Op], bool] | None = None) -> list[Op]:
    """Return the ops that `tensors` depend on, each after those it reads.

    The search ends at ops that are not `within`.
    """
    order: list[Op] = []
    seen: set[Op] = set()
    stack = [(tensor.producer, False) for tensor in tensors if tensor.producer]
    while stack:
        op, finished = stack.pop()
        if finished:
            order.append(op)
        elif op not in seen and (within is None or within(op)):
            seen.add(op)
            stack.append((op, True))
            stack += [(tensor.producer, False) for tensor in op.inputs if tensor.producer]
    return order


def evaluate(tensors: Sequence[Tensor], given: dict[Tensor, Array]) -> list[Array]:
    """Compute the values of `tensors` at compile time, from constants and the inputs in `given`."""
    known = dict(given)

    def value_of(tensor: Tensor) -> Array:
        return known[tensor] if tensor.value is None else tensor.value

    for op in ancestors(tensors):
        known.update(zip(op.outputs, run_reference(op, [value_of(tensor) for tensor in op.inputs]), strict=True))
    return [value_of(tensor) for tensor in tensors]
