"""Operations on each element by itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import BOOL, FLOAT32, INT64, DType, is_float, require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.sizes import Size, broadcast_shapes
from benday.ops.compose import arange, cast

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN")
LOGICAL = ("And", "Or", "Xor", "Not")


@dataclass(frozen=True)
class Elementwise(Operation):
    """A function that the IR and ONNX both know as `op_type`. Its operands have one type, and broadcast."""

    op_type: str

    def describe(self) -> str:
        return self.op_type.lower()

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        if self.op_type in (*LOGICAL, "Where"):
            require(inputs[0].dtype == BOOL, "it needs booleans, such as those of `mask == 0` or `mask.bool()`")
        shape = broadcast_shapes(*(operand.shape for operand in inputs))
        return TensorType(shape, BOOL if self.op_type in COMPARISONS else inputs[-1].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return context.graph.emit(self.op_type, *inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        if self.op_type == "Where" and inputs[1].dtype == BOOL:  # onnxruntime has no kernel for that
            chosen = onnx.node("And", inputs[0], inputs[1])
            return onnx.node("Or", chosen, onnx.node("And", onnx.node("Not", inputs[0]), inputs[2]))
        one = np.ones((), inputs[-1].dtype)
        if self.op_type == "Log1p":
            return onnx.node("Log", onnx.node("Add", inputs[0], one))
        if self.op_type == "Expm1":
            return onnx.node("Sub", onnx.node("Exp", inputs[0]), one)
        if self.op_type == "Silu":
            return onnx.node("Mul", inputs[0], onnx.node("Sigmoid", inputs[0]))
        return onnx.node(self.op_type, *inputs)


@dataclass(frozen=True)
class FloorDivide(Operation):
    """The quotient of integers, rounded down as in Python. The IR and ONNX round towards zero."""

    name = "floor_divide"

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(broadcast_shapes(inputs[0].shape, inputs[1].shape), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        dividend, divisor = inputs
        remainder = dividend.apply("Remainder", divisor) * divisor.apply("Sign")
        return dividend / divisor - cast(remainder.apply("Less", 0), dividend.dtype)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Div", onnx.node("Sub", inputs[0], onnx.node("Mod", *inputs)), inputs[1])


@dataclass(frozen=True)
class Gelu(Operation):
    approximate: str

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        require(self.approximate in ("none", "tanh"), f"approximate is {self.approximate!r}, not 'none' or 'tanh'")
        require(is_float(inputs[0].dtype), "it needs floats")
        return inputs[0]

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("Gelu", approximate=self.approximate)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Gelu", inputs[0], approximate=self.approximate)


@dataclass(frozen=True)
class Cast(Operation):
    dtype: DType

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].shape, self.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return cast(inputs[0], self.dtype)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Cast", inputs[0], to=self.dtype)


@dataclass(frozen=True)
class Detach(Operation):
    is_view = True

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("Detach")

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.mark(onnx.node("Identity", inputs[0]), detach=True)


def dropout_to_onnx(onnx: OnnxWriter, x: OnnxValue | str, probability: float) -> str:
    if not probability:
        return x if isinstance(x, str) else x.name
    if onnx.is_for_training_only:
        return onnx.mark(onnx.node("Dropout", x, np.array(probability, FLOAT32)))
    return onnx.node("Dropout", x, np.array(probability, FLOAT32), np.array(True))


@dataclass(frozen=True)
class Dropout(Operation):
    """It stays in a trace where it is off, with a probability of zero, so that training and inference line up."""

    probability: float

    def for_inference(self) -> Operation:
        return replace(self, probability=0)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        if not self.probability:
            return inputs[0]
        return inputs[0].apply("Dropout", context.graph.constant(self.probability, FLOAT32), context.random_key())

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return dropout_to_onnx(onnx, inputs[0], self.probability)


@dataclass(frozen=True)
class SizeAsTensor(Operation):
    size: Size

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((), INT64)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return context.graph.constant(self.size, INT64)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.scalar(self.size)


@dataclass(frozen=True)
class Arange(Operation):
    """The integers from 0 up to `count`."""

    count: Size

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((self.count,), INT64)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return arange(context.graph, int(self.count))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Range", onnx.scalar(0), onnx.scalar(self.count), onnx.scalar(1))
