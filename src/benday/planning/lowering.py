"""Gives every tensor of a decomposed graph an access, and turns its primitives into nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benday.ir.access import Access, Value
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.nodes import COPY, FusedKernel, Map, Move, Node, Reduce
from benday.ir.target import Target
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Type, without_repeats
from benday.ops.arrays.views import Iota
from benday.ops.base import Primitive, View
from benday.planning.layout import gather_layout_preferences, low_precision_tensors
from benday.planning.splitting import split_reduction


@dataclass(frozen=True, slots=True)
class Destination:
    """Where an output must end up, and the value that lies there until then."""

    access: Access
    previous: Value | None = None


@dataclass(frozen=True, slots=True)
class OutputAlias:
    """The move that puts an output in its destination, and the value that lies there until then."""

    move: Move
    previous: Value | None


@dataclass
class Lowered:
    """The result of lowering a graph: its nodes, and the access of each tensor."""

    nodes: list[Node] = field(default_factory=list)
    accesses: dict[Tensor, Access] = field(default_factory=dict)
    #: The whole of each value in memory that planning must allocate.
    layouts: dict[Value, Access] = field(default_factory=dict)
    constants: dict[Value, Array] = field(default_factory=dict)
    results: list[Access] = field(default_factory=list)
    output_aliases: list[OutputAlias] = field(default_factory=list)


def lower(
    graph: Graph, inputs: Sequence[Access | None], outputs: Sequence[Destination | None], target: Target
) -> Lowered:
    """Lower a decomposed graph to nodes and accesses.

    An input that is None gets a place in the arena, and an output that is None stays there as a result.
    """
    return _Lowering(graph, inputs, outputs, target).lowered


class _Lowering:
    """One run of lowering, which fills in `lowered` op by op as it is constructed."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Access | None], outputs: Sequence[Destination | None], target: Target
    ) -> None:
        self.lowered, self.target = Lowered(), target
        ops = graph.ordered()
        bound = zip(graph.outputs, outputs, strict=True)
        self.layout_preferences = gather_layout_preferences(
            ops, {tensor: place.access.order for tensor, place in bound if place}
        )
        self.low_precision = low_precision_tensors(ops)
        for tensor, given in zip(graph.inputs, inputs, strict=True):
            self.lowered.accesses[tensor] = given or self._allocate(tensor, range(tensor.rank))
        for op in ops:
            self._lower(op)
        claimed = {self.lowered.accesses[tensor].value for tensor in graph.inputs}
        for tensor, destination in zip(graph.outputs, outputs, strict=True):
            if destination is None:
                self._keep(tensor)
        claimed.update(result.value for result in self.lowered.results)
        for tensor, destination in zip(graph.outputs, outputs, strict=True):
            if destination and tensor.size:
                self._move_output(tensor, destination, claimed)
        self._drop_dead_nodes()

    def _drop_dead_nodes(self) -> None:
        """Drop the nodes whose results nothing reads.

        An op with empty outputs has no nodes, which can leave its operands unread.
        """
        lowered, kept = self.lowered, []
        needed = {
            access.value for access in (*lowered.results, *(alias.move.write for alias in lowered.output_aliases))
        }
        for node in reversed(lowered.nodes):
            if node.op.definition.has_effect or any(write.value in needed for write in node.writes):
                kept.append(node)
                needed.update(read.value for read in node.reads)
        lowered.nodes = kept[::-1]

    def _allocate(self, tensor: Tensor, order: Sequence[int], dtype: DType | None = None) -> Access:
        if not tensor.size:
            return Access.dense(Value(tensor.name, tensor.dtype, "literal", 0), tensor.shape)
        access = Access.dense(Value(tensor.name, dtype or tensor.dtype), tensor.shape, order)
        self.lowered.layouts[access.value] = access
        return access

    def _read(self, tensor: Tensor) -> Access:
        if tensor not in self.lowered.accesses:
            assert tensor.value is not None
            distinct = without_repeats(tensor.value) if tensor.rank else tensor.value
            if distinct.size <= 1:
                value = Value(tensor.name, tensor.dtype, "literal", distinct.item() if distinct.size else 0)
                access = Access.dense(value, ())
            else:
                # A transposed constant stays as it lies, since it may be a large frozen table.
                order = sorted(range(tensor.rank), key=lambda axis: -distinct.strides[axis])
                access = Access.dense(Value(tensor.name, tensor.dtype), distinct.shape, order)
                self.lowered.constants[access.value] = np.require(distinct.transpose(order), requirements=["C", "A"])
            self.lowered.accesses[tensor] = access.broadcast(tensor.shape)
        return self.lowered.accesses[tensor]

    def _copy(self, op: Op, tensor: Tensor, read: Access, order: Sequence[int], dtype: DType | None = None) -> Access:
        copy = self._allocate(tensor, order, dtype)
        if tensor.size:
            self.lowered.nodes.append(Map(op, [read], [copy], COPY))
        return copy

    def _order(self, tensor: Tensor, natural: Sequence[int]) -> Sequence[int]:
        return (
            self.layout_preferences[tensor].apply(tensor.shape, natural)
            if tensor in self.layout_preferences
            else natural
        )

    def _lower(self, op: Op) -> None:
        definition, reads = op.definition, [self._read(tensor) for tensor in op.inputs]
        if isinstance(definition, Iota):
            self.lowered.accesses[op.output] = definition.access(op)
        elif definition.is_conversion and not op.priorities and _widens(op, reads[0]):
            self.lowered.accesses[op.output] = reads[0]  # every read widens anyway
        elif isinstance(definition, View):
            self.lowered.accesses[op.output] = self._view(op, definition, reads[0])
        else:
            assert isinstance(definition, Primitive), f"{op!r} was not decomposed"
            orders = [self._order(out, definition.order(op, reads, i)) for i, out in enumerate(op.outputs)]
            for position in definition.overwritten(op):
                reads[position] = self._copy(op, op.inputs[position], reads[position], orders[position])
            for position, read in enumerate(reads):
                if read.value.kind not in definition.readable and read.size:
                    reads[position] = self._in_memory(op, op.inputs[position], read)
            dtypes = [self._low_precision_type(op, definition, reads, position) for position in range(len(op.outputs))]
            writes = list(map(self._allocate, op.outputs, orders, dtypes))
            self.lowered.accesses.update(zip(op.outputs, writes, strict=True))
            if definition.has_effect or any(write.size for write in writes):
                for node in definition.lower(op, reads, writes):
                    if isinstance(node, FusedKernel) and not self.target.fused_ops_work_in_place:
                        node.overwritable = ()
                    parts = split_reduction(node, self.target) if isinstance(node, Reduce) else None
                    if parts:
                        self.lowered.layouts[parts.partial.value] = parts.partial
                    self.lowered.nodes += parts.nodes if parts else [node]

    def _in_memory(self, op: Op, tensor: Tensor, read: Access) -> Access:
        """Store a literal or an index in memory, once along each axis that it is repeated on."""
        distinct = read._replace(
            shape=tuple(n if stride else 1 for n, stride in zip(read.shape, read.strides, strict=True))
        )
        stand_in = Tensor(tensor.graph, Type(distinct.shape, tensor.dtype), tensor.producer)
        return self._copy(op, stand_in, distinct, distinct.order).broadcast(read.shape)

    def _low_precision_type(
        self, op: Op, definition: Primitive, reads: Sequence[Access], position: int
    ) -> DType | None:
        """Return the 16-bit type that a float32 result is stored in, if any.

        A padded copy takes that of its original.
        """
        if op.outputs[position] not in self.low_precision and not op.source.definition.pads_operands:
            return None
        if (
            op.outputs[position].dtype != FLOAT32
            or position in definition.overwritten(op)
            or not definition.can_lower_precision
        ):
            return None
        stored = {read.value.dtype for read in reads if read.in_memory} if op.source.definition.pads_operands else set()
        return self.low_precision.get(op.outputs[position]) or (
            stored.pop() if definition.holds_operands and len(stored) == 1 else None
        )

    def _view(self, op: Op, definition: View, read: Access) -> Access:
        view = definition.view(op, read)
        if view is None:
            view = definition.view(op, self._copy(op, op.inputs[0], read, range(len(read.shape)), read.value.dtype))
            assert view is not None
            view.value.name = op.output.name
        elif op.source is op and any(priority <= 0 for priority in op.priorities.values()):
            return self._copy(op, op.output, view, self._order(op.output, range(op.output.rank)))
        return view

    def _is_whole(self, access: Access) -> bool:
        layout = self.lowered.layouts.get(access.value)
        return layout is not None and access.is_packed and access.footprint == access.size == layout.size

    def _keep(self, tensor: Tensor) -> None:
        """Add an output to the results, as a copy unless it is a whole value of its own type.

        A view of state would change under the caller, and one of a larger value would keep all of it alive.
        """
        read = self._read(tensor)
        op = _copying(tensor)
        as_it_is = self._is_whole(read) and read.value.dtype == tensor.dtype
        self.lowered.results.append(read if as_it_is else self._copy(op, tensor, read, range(tensor.rank)))

    def _move_output(self, tensor: Tensor, destination: Destination, claimed: set[Value]) -> None:
        """Move an output to its destination.

        Each aliased output gets a value of its own, so that any can be made in place, and two can swap.
        """
        read, op = self._read(tensor), _copying(tensor)
        if not self._is_whole(read) or read.value in claimed or read.value.dtype != destination.access.value.dtype:
            read = self._copy(op, tensor, read, destination.access.order, destination.access.value.dtype)
        claimed.add(read.value)
        move = Move(op, [read], [destination.access], COPY)
        self.lowered.nodes.append(move)
        self.lowered.output_aliases.append(OutputAlias(move, destination.previous))


def _widens(op: Op, read: Access) -> bool:
    return read.in_memory and op.output.dtype == FLOAT32 and read.value.dtype in (FLOAT16, BFLOAT16)


def _copying(tensor: Tensor) -> Op:
    """Return an op to answer for the copying of an output, in the phase that produced it."""
    op = Op(tensor.graph, "Copy", {})
    op.scope = tensor.producer.scope if tensor.producer else op.scope._replace(position=-1)
    return op
