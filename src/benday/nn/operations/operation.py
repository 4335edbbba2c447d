"""What an operation defines, and what the IR emitter and the ONNX exporter give it to work with."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, ClassVar, NamedTuple, Protocol

from benday.ir.graph import Graph
from benday.ir.graph import Tensor as IrTensor
from benday.ir.network import Mode
from benday.ir.types import Array, DType
from benday.nn.operations.sizes import Shape, Size
from benday.ops.compose import expand, total


class TensorType(NamedTuple):
    """A shape, which may have symbolic sizes, and a dtype."""

    shape: Shape
    dtype: DType


def empty_result(shape: tuple[int, ...], operands: Sequence[IrTensor]) -> IrTensor:
    """Return a tensor without elements that depends on the operands. A rank with no rows still needs each gradient."""
    return expand(reduce(add, (total(operand, keepdims=False) for operand in operands)) * 0, shape)


class IrContext(Protocol):
    """The compiler's graph, while one operation is added to it."""

    graph: Graph
    mode: Mode

    def random_key(self) -> IrTensor:
        """Return a key for random numbers that no other operation has."""

    def buffer_name(self, position: int) -> str:
        """Return the name of the buffer that is the operation's input at `position`."""


class OnnxValue(NamedTuple):
    """An operand in the ONNX graph that is being written."""

    name: str
    shape: Shape
    dtype: DType


class OnnxWriter(Protocol):
    """An ONNX graph, while one operation is added to it."""

    #: Whether the operation acts in training alone, as dropout does, so that its nodes must be marked.
    is_for_training_only: bool

    def node(self, op_type: str, *inputs: OnnxValue | str | Array, **attributes: Any) -> str:
        """Add a node and return the name of its output. An array becomes a constant."""

    def scan(self, state: str, stacks: Sequence[str], step: Callable[[str, Sequence[str]], tuple[str, str]]) -> str:
        """Add a loop over the first axis of `stacks`, and return the stack of its results.

        `step` maps the state and a row of each stack to the next state and a result. It may add no constant or size.
        """

    def sizes(self, *sizes: Size) -> str:
        """Return an int64 vector of those sizes."""

    def scalar(self, size: Size) -> str:
        """Return a size as an int64 scalar."""

    def mark(self, output: str, **settings: object) -> str:
        """Record what the node with that output does in training, for which ONNX has no word. Return `output`."""


@dataclass(frozen=True)
class Operation(ABC):
    """Its fields are its settings. Two operations with equal fields compute the same."""

    #: For error messages. By default it is the class's name.
    name: ClassVar[str] = ""
    #: Whether PyTorch's result may share the memory of its input, so that changing one in place changes both.
    is_view: ClassVar[bool] = False

    def describe(self) -> str:
        return self.name or type(self).__name__.lower()

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        """Return the type of the result, or raise a `RuleError`. By default it is that of the first input."""
        return inputs[0]

    @abstractmethod
    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        """Emit the compiler's ops. All sizes are integers by now."""

    @abstractmethod
    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        """Spell the operation in standard ONNX ops, for any size of the free axes."""

    def for_inference(self) -> Operation:
        """Return the operation with dropout and batch statistics switched off."""
        return self
