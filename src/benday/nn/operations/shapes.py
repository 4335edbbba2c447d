"""Operations that rearrange a tensor. Their axes are never negative."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import INT64, require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.sizes import Shape, Size, concrete, is_multiple_of_axes, is_same, may_be_same, product
from benday.ops import compose


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Operation):
    is_view = True
    shape: Shape

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        is_valid = all(not isinstance(size, int) or size >= 0 for size in self.shape)
        excess = product(self.shape) - product(inputs[0].shape)
        fits = may_be_same(excess, 0) and not is_multiple_of_axes(excess)
        require(is_valid and fits, f"its elements do not make the shape {list(self.shape)}")
        return TensorType(self.shape, inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return compose.reshape(inputs[0], concrete(self.shape))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        if any(is_same(size, 0) for size in self.shape):
            return onnx.node("Reshape", inputs[0], onnx.sizes(*self.shape), allowzero=1)
        sizes = list(self.shape)
        for axis, (old, new) in enumerate(zip(inputs[0].shape, self.shape, strict=False)):
            if not isinstance(new, int) and is_same(old, new):
                sizes[axis] = 0  # which copies the input's
        return onnx.node("Reshape", inputs[0], onnx.sizes(*sizes))


@dataclass(frozen=True)
class Permute(Operation):
    is_view = True
    order: tuple[int, ...]

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        shape, dtype = inputs[0]
        require(sorted(self.order) == list(range(len(shape))), f"{list(self.order)} must name each axis once")
        return TensorType(tuple(shape[axis] for axis in self.order), dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return compose.transpose(inputs[0], self.order)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Transpose", inputs[0], perm=list(self.order))


@dataclass(frozen=True)
class Expand(Operation):
    is_view = True
    shape: Shape

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        old_shape = inputs[0].shape
        pairs = zip(reversed(old_shape), reversed(self.shape), strict=False)
        fits = len(old_shape) <= len(self.shape) and all(is_same(old, 1) or may_be_same(old, new) for old, new in pairs)
        require(fits, f"only axes of size 1 can grow, so it cannot become {list(self.shape)}")
        return TensorType(self.shape, inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return compose.expand(inputs[0], concrete(self.shape))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Expand", inputs[0], onnx.sizes(*self.shape))


@dataclass(frozen=True)
class Slice(Operation):
    """`count` elements along an axis, which are all in range. The step is positive."""

    is_view = True
    axis: int
    start: Size
    count: Size
    step: int = 1

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(with_size(inputs[0].shape, self.axis, self.count), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        start, count = concrete([self.start, self.count])
        return compose.take(inputs[0], {self.axis: range(start, start + count * self.step, self.step)})

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        bounds = self.start, self.start + self.count * self.step, self.axis, self.step
        return onnx.node("Slice", inputs[0], *map(onnx.sizes, bounds))


@dataclass(frozen=True)
class Flip(Operation):
    axis: int

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return compose.flip(inputs[0], [self.axis])

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Slice", inputs[0], *map(onnx.sizes, (-1, -np.iinfo(INT64).max, self.axis, -1)))


@dataclass(frozen=True)
class Concat(Operation):
    name = "cat"
    axis: int

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        shape = with_size(inputs[0].shape, self.axis, 0)
        length: Size = 0
        for part in inputs:
            fits = len(part.shape) == len(shape) and all(map(may_be_same, with_size(part.shape, self.axis, 0), shape))
            require(fits, f"the tensors may differ only along axis {self.axis}")
            length += part.shape[self.axis]
        return TensorType(with_size(shape, self.axis, length), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return compose.concat(inputs, self.axis)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Concat", *inputs, axis=self.axis)


@dataclass(frozen=True)
class Pad(Operation):
    """`value` before and after each axis. A negative width crops."""

    before: Shape
    after: Shape
    value: float

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        sizes = zip(self.before, inputs[0].shape, self.after, strict=True)
        return TensorType(tuple(before + size + after for before, size, after in sizes), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        widths = zip(concrete(self.before), concrete(self.after), strict=True)
        return compose.pad(inputs[0], {axis: pair for axis, pair in enumerate(widths) if any(pair)}, self.value)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Pad", inputs[0], onnx.sizes(*self.before, *self.after), np.array(self.value, inputs[0].dtype))
