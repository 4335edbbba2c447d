"""Gives the 16-bit products of mixed precision operands that are stored in 16 bits already.

A library multiplies only operands of one type, so each product would otherwise round its float32 operand for itself.
After this pass an activation is rounded by the kernel that makes it, a weight that trains once in a step, and a frozen
weight never, since the device keeps it rounded.
"""

from collections.abc import Callable

import numpy as np

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.target import Target
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from benday.ops.arrays.contraction import suits_library
from benday.ops.compose import cast
from benday.ops.control_flow.loops import Scan
from benday.planning.layout import low_precision_tensors

#: Returns a new input of the graph that stands for a frozen weight in that type, or None for any other tensor.
CopyOfFrozen = Callable[[Tensor, DType], Tensor | None]


def round_operands(graph: Graph, dtype: DType, target: Target, copy_of_frozen: CopyOfFrozen) -> None:
    """Round the operands in a decomposed graph and in its loops."""
    _Rounding(graph, dtype, target, copy_of_frozen).run()


def _only_relabels(op: Op) -> bool:
    """Return whether the op is a view or a widening cast, which kernels read through."""
    widens = op.definition.is_conversion and op.output.dtype == FLOAT32 and op.inputs[0].dtype in (FLOAT16, BFLOAT16)
    return op.definition.is_view or widens


def _source_of(tensor: Tensor) -> Tensor:
    """Return the tensor whose memory a kernel reads for this one."""
    while tensor.producer and _only_relabels(tensor.producer):
        tensor = tensor.producer.inputs[0]
    return tensor


class _Rounding:
    """The pass over one graph. For a loop's body, `outer` is the pass over the graph around it, and the loop."""

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        target: Target,
        copy_of_frozen: CopyOfFrozen,
        outer: "tuple[_Rounding, Op] | None" = None,
    ) -> None:
        self.graph, self.dtype, self.target, self.copy_of_frozen = graph, dtype, target, copy_of_frozen
        self.low_precision = low_precision_tensors(graph.ordered())
        self.copies: dict[Tensor, Tensor] = {}
        self.outer = outer
        #: For each input of a loop's body that is the same in all iterations, the tensor outside.
        self.fixed: dict[Tensor, Tensor] = {}
        if outer:
            fixed = Scan.parts(outer[1])[2]
            self.fixed = dict(zip(graph.inputs[fixed], outer[1].inputs[fixed], strict=True))

    def run(self) -> None:
        ops = self.graph.ordered()
        products = [op for op in ops if op.type == "Einsum" and self._multiplies_in_16_bits(op)]
        operands = [(op, x) for op in products for x in op.inputs if self._stored_type(x) != self.dtype]
        worth_rounding = {_source_of(x) for op, x in operands if self._is_worth_rounding(op, x)}
        for op, operand in operands:  # smaller products read a copy that exists anyway, too
            if _source_of(operand) in worth_rounding:
                op.set_input(op.inputs.index(operand), self._rounded(operand, op))
        for loop in (op for op in ops if op.type == "Scan"):
            _Rounding(loop.regions[0], self.dtype, self.target, self.copy_of_frozen, (self, loop)).run()
        self.graph.prune()
        if self.outer:
            self._drop_unread_inputs(self.outer[1])

    def _drop_unread_inputs(self, loop: Op) -> None:
        """Let a loop go without the originals of its rounded operands, which may then never be stored."""
        for position, tensor in enumerate(self.graph.inputs):
            if tensor in self.copies and tensor in self.fixed and not tensor.uses:
                loop.set_input(position, loop.graph.constant(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)))

    def _stored_type(self, tensor: Tensor) -> DType:
        source = _source_of(tensor)
        if self.outer and source in self.fixed:
            return self.outer[0]._stored_type(self.fixed[source])
        return self.low_precision.get(source, source.dtype)

    def _multiplies_in_16_bits(self, op: Op) -> bool:
        return op.output.dtype == FLOAT32 and self.dtype in map(self._stored_type, (*op.inputs, op.output))

    def _is_frozen(self, tensor: Tensor) -> bool:
        source = _source_of(tensor)
        if self.outer:
            return source in self.fixed and self.outer[0]._is_frozen(self.fixed[source])
        return source.is_frozen

    def _is_worth_rounding(self, product: Op, operand: Tensor) -> bool:
        source = _source_of(operand)
        if source.value is not None:
            return False
        reads_most_of_it = 2 * operand.size >= source.size or source.is_parameter
        return self._is_frozen(source) or (reads_most_of_it and suits_library(product, self.target))

    def _rounded(self, tensor: Tensor, reader: Op) -> Tensor:
        """Return a float32 tensor with the same values, that is stored in 16 bits."""
        if tensor not in self.copies:
            op = tensor.producer
            with self.graph.scoped(op.scope if op and not self._is_of_inputs(tensor) else reader.scope):
                self.copies[tensor] = self._copy(tensor, reader)
        return self.copies[tensor]

    @staticmethod
    def _is_of_inputs(tensor: Tensor) -> bool:
        return _source_of(tensor).producer is None

    def _copy(self, tensor: Tensor, reader: Op) -> Tensor:
        op = tensor.producer
        if op and op.definition.is_view:
            return self._rounded(op.inputs[0], reader).apply(op.type, **op.attributes)
        if op and _only_relabels(op):
            return self._rounded(op.inputs[0], reader)
        if op and op.type == "Assemble" and tensor.dtype == FLOAT32:  # a padded weight, whose padding is a constant
            parts = [part if part.value is not None else self._rounded(part, reader) for part in op.inputs]
            copy = self.graph.emit(op.type, *parts, **op.attributes)
            copy.stored_as = self.dtype
            return copy
        if self.outer and tensor in self.fixed:
            return self._as_input(self.outer[0]._rounded(self.fixed[tensor], self.outer[1]), self.outer[1])
        return cast(self.copy_of_frozen(tensor, self.dtype) or cast(tensor, self.dtype), FLOAT32)

    def _as_input(self, outside: Tensor, loop: Op) -> Tensor:
        """Pass a tensor into the loop's body. The count of a loop that stops early stays its last operand."""
        inside, count = self.graph.add_input(outside.type), loop.inputs[-1]
        loop.connect(outside)
        if "stops_early" in loop.attributes:
            loop.set_input(len(loop.inputs) - 2, outside)
            loop.set_input(len(loop.inputs) - 1, count)
            self.graph.inputs[-2:] = reversed(self.graph.inputs[-2:])
        return inside
