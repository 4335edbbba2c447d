"""Convolution, pooling and resizing of tensors that are [batch, channels, *space]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.sizes import Shape, Size, concrete, may_be_same, smaller
from benday.ops.compose import along
from benday.ops.layers.pooling import average_pool
from benday.ops.layers.resizing import gather_taps, interpolation_taps, weighted_taps
from benday.ops.layers.windows import Sliding


@dataclass(frozen=True)
class Windows:
    """How a kernel slides over the spatial axes. Each field but the last has an entry for each of them."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding_before: tuple[int, ...]
    padding_after: tuple[int, ...]
    ceil_mode: bool = False

    def output_space(self, x: TensorType) -> Shape:
        rank = len(self.kernel)
        require(len(x.shape) == rank + 2, f"it needs an input with {rank + 2} axes: the batch, the channels and space")
        require(min(*self.kernel, *self.stride, *self.dilation) > 0, "kernel, stride and dilation must be positive")
        require(min(self.padding_before) >= 0, "its padding is negative")
        space: list[Size] = []
        for axis, size in enumerate(x.shape[2:]):
            before, stride = self.padding_before[axis], self.stride[axis]
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            slack = size + before + self.padding_after[axis] - span
            count = (slack + stride) // stride
            if self.ceil_mode:  # the last window may overhang the end, but not begin in the padding
                count = smaller((slack + 2 * stride - 1) // stride, (size + before + stride - 1) // stride)
            require(not isinstance(count, int) or count > 0, f"its kernel spans {span}, more than axis {axis + 2} has")
            space.append(count)
        return tuple(space)

    def over(self, x: IrTensor) -> Sliding:
        positions = concrete(self.output_space(TensorType(x.shape, x.dtype)))
        return Sliding(x.shape[2:], positions, self.kernel, self.stride, self.dilation, self.padding_before)

    def onnx_attributes(self) -> dict[str, Any]:
        pads = [*self.padding_before, *self.padding_after]
        return {"kernel_shape": self.kernel, "strides": self.stride, "dilations": self.dilation, "pads": pads}


@dataclass(frozen=True)
class Conv(Operation):
    """(x, weight) or (x, weight, bias)."""

    windows: Windows
    groups: int

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        x, weight = inputs[:2]
        space, channels = self.windows.output_space(x), weight.shape[1] * self.groups
        require(may_be_same(x.shape[1], channels), f"the layer takes {channels} channels, and gets {x.shape[1]}")
        require(x.dtype == weight.dtype, "its input must have the type of its weight; call .float() first")
        return TensorType((x.shape[0], weight.shape[0], *space), x.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        y = inputs[0].apply("Conv", inputs[1], sliding=self.windows.over(inputs[0]), group=self.groups)
        return y + along(inputs[2], 1, y.rank) if len(inputs) > 2 else y

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Conv", *inputs, group=self.groups, **self.windows.onnx_attributes())


@dataclass(frozen=True)
class MaxPool(Operation):
    name = "max_pool"
    windows: Windows

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType((*inputs[0].shape[:2], *self.windows.output_space(inputs[0])), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("MaxPool", sliding=self.windows.over(inputs[0]))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("MaxPool", *inputs, ceil_mode=int(self.windows.ceil_mode), **self.windows.onnx_attributes())


@dataclass(frozen=True)
class AvgPool(MaxPool):
    name = "avg_pool"
    count_include_pad: bool

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return average_pool(inputs[0], self.windows.over(inputs[0]), self.windows.padding_after, self.count_include_pad)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        switches = {"ceil_mode": int(self.windows.ceil_mode), "count_include_pad": int(self.count_include_pad)}
        return onnx.node("AveragePool", *inputs, **switches, **self.windows.onnx_attributes())


@dataclass(frozen=True)
class Interpolate(Operation):
    """Resizes the spatial axes to `space`, in one of ONNX's modes: nearest, linear or cubic."""

    space: Shape
    mode: str
    align_corners: bool

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        shape, dtype = inputs[0]
        require(len(shape) == len(self.space) + 2, f"{list(self.space)} must have a size for each spatial axis")
        return TensorType((*shape[:2], *self.space), dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        x = inputs[0]
        for axis, new in enumerate(concrete(self.space), 2):
            old, places = x.shape[axis], np.arange(new)
            if new == old:
                continue
            if self.mode == "nearest":
                x = gather_taps(x, axis, places * old // new)
                continue
            sources = places * (old - 1) / max(new - 1, 1) if self.align_corners else (places + 0.5) * old / new - 0.5
            x = weighted_taps(x, axis, *interpolation_taps(sources, old, is_cubic=self.mode == "cubic"))
        return x

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        settings = {"coordinate_transformation_mode": "align_corners" if self.align_corners else "half_pixel"}
        if self.mode == "nearest":
            settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        sizes = onnx.sizes(*inputs[0].shape[:2], *self.space)
        return onnx.node("Resize", inputs[0], "", "", sizes, mode=self.mode, **settings)
