"""Operations along whole axes, which are never negative."""

from collections.abc import Sequence
from dataclasses import dataclass

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import INT64, is_float, require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.shapes import with_size
from benday.ops.arrays.cumulative import running_total
from benday.ops.arrays.reductions import best_position
from benday.ops.compose import reduce


@dataclass(frozen=True)
class Reduce(Operation):
    op_type: str  # ReduceSum, ReduceMean, ReduceMax or ReduceMin
    axes: tuple[int, ...]
    keepdim: bool

    def describe(self) -> str:
        return self.op_type.removeprefix("Reduce").lower()

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        shape, dtype = inputs[0]
        require(self.op_type != "ReduceMean" or is_float(dtype), "it needs floats; call .float() first")
        if self.keepdim:
            return TensorType(tuple(1 if axis in self.axes else size for axis, size in enumerate(shape)), dtype)
        return TensorType(tuple(size for axis, size in enumerate(shape) if axis not in self.axes), dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return reduce(self.op_type, inputs[0], self.axes, self.keepdim)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node(self.op_type, inputs[0], onnx.sizes(*self.axes), keepdims=int(self.keepdim))


@dataclass(frozen=True)
class ArgMax(Operation):
    """The position of the first largest element, or the first smallest. The axis stays, with size 1."""

    axis: int
    largest: bool = True

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(with_size(inputs[0].shape, self.axis, 1), INT64)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return best_position(inputs[0], self.axis, self.largest)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("ArgMax" if self.largest else "ArgMin", inputs[0], axis=self.axis)


@dataclass(frozen=True)
class CumSum(Operation):
    axis: int

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return running_total(inputs[0], self.axis)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("CumSum", inputs[0], onnx.scalar(self.axis))


@dataclass(frozen=True)
class Softmax(Operation):
    axis: int
    log: bool = False

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        require(is_float(inputs[0].dtype), "it needs floats")
        return inputs[0]

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("LogSoftmax" if self.log else "Softmax", axis=self.axis)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("LogSoftmax" if self.log else "Softmax", inputs[0], axis=self.axis)
