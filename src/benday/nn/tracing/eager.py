"""Emitting tensors into the compiler's graph one at a time, while the code that makes them is still running.

An objective needs that, since only the graph can tell the shapes of what a model gives it.
"""

from collections.abc import Callable
from typing import NoReturn

from benday.base.errors import ModelError
from benday.ir.graph import Graph
from benday.ir.graph import Tensor as IrTensor
from benday.ir.network import Mode
from benday.ir.types import RuleError
from benday.nn.parameter import Parameter, StoredTensor
from benday.nn.tensor import Constant, Tensor
from benday.nn.value import Value, ancestors, mismatch


class Emitted(Tensor):
    """A tensor that the graph has already."""

    def __init__(self, tensor: IrTensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor = tensor


class EagerEmitter:
    """It is the `IrContext` of the operations. Parameters and buffers become constants."""

    def __init__(self, graph: Graph, mode: Mode, random_key: Callable[[], IrTensor]) -> None:
        """`random_key` returns a new key at each call."""
        self.graph, self.mode, self._random_key = graph, mode, random_key
        self._emitted: dict[int, tuple[Value, IrTensor]] = {}  # by the `id` of each value, which this keeps alive

    def random_key(self) -> IrTensor:
        return self._random_key()

    def buffer_name(self, position: int) -> NoReturn:
        raise RuleError("only a model in a Trainer updates its buffers. Call eval() on the module first")

    def emit(self, tensor: Tensor) -> IrTensor:
        for value in ancestors([tensor]):
            if id(value) not in self._emitted:
                self._emitted[id(value)] = value, self._tensor_for(value)
        return self._emitted[id(tensor)][1]

    def _tensor_for(self, value: Value) -> IrTensor:
        if isinstance(value, Emitted) and value.tensor.graph is self.graph:
            return value.tensor
        if isinstance(value, Parameter) and value.requires_grad and self.mode.purpose == "train":
            raise ModelError(
                f"{value.line}: the loss uses this parameter, but it is no part of the model, so it would never "
                "train. Move it into the model, or call requires_grad_(False) on it."
            )
        if isinstance(value, Constant | StoredTensor):
            return self.graph.constant(value.values, value.dtype)
        if value.operation is None:
            raise ModelError(f"{value.line}: this tensor has no values outside the call that made it. Compute it anew.")
        try:
            return value.operation.to_ir(self, [self._emitted[id(operand)][1] for operand in value.inputs])
        except RuleError as error:
            raise mismatch(value.operation.describe(), error, value.inputs, value.line, "") from error
