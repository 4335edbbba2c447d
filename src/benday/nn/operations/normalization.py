"""Normalization. The inputs are x, a weight and a bias, which are ones and zeros where a layer has none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.sizes import may_be_same
from benday.ops.compose import along, reshape
from benday.ops.layers.normalization import by_channel


def _require_channels(x: TensorType, weight: TensorType) -> None:
    require(len(x.shape) >= 2, "its input needs a batch axis and a channel axis")
    require(x.dtype == weight.dtype, "its input must have the type of its weight; call .float() first")
    require(
        may_be_same(x.shape[1], weight.shape[0]),
        f"the layer has {weight.shape[0]} channels, and its input has {x.shape[1]}",
    )


@dataclass(frozen=True)
class LayerNorm(Operation):
    """Over the last axes, which have the weight's shape. The bias may be left out."""

    name = "layer_norm"
    eps: float

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        x, weight = inputs[:2]
        last_axes = x.shape[-len(weight.shape) :]
        fits = len(last_axes) == len(weight.shape) and all(map(may_be_same, last_axes, weight.shape))
        require(fits, f"the input's shape must end with {list(weight.shape)}")
        require(x.dtype == weight.dtype, "its input must have the type of its weight; call .float() first")
        return x

    def _normalize(self, op_type: str, inputs: Sequence[IrTensor]) -> IrTensor:
        x, weight = inputs[:2]
        bias = inputs[2] if len(inputs) > 2 else x.like(0)
        return x.apply(op_type, weight, bias, axes=tuple(range(x.rank - weight.rank, x.rank)), epsilon=self.eps)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return self._normalize("LayerNormalization", inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("LayerNormalization", *inputs, axis=-len(inputs[1].shape), epsilon=float(self.eps))


@dataclass(frozen=True)
class RMSNorm(LayerNorm):
    name = "rms_norm"

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return self._normalize("RMSNormalization", inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        x, weight = inputs
        mean_square = onnx.node("ReduceMean", onnx.node("Mul", x, x), onnx.sizes(*range(-len(weight.shape), 0)))
        root = onnx.node("Sqrt", onnx.node("Add", mean_square, np.array(self.eps, x.dtype)))
        return onnx.node("Mul", onnx.node("Div", x, root), weight)


@dataclass(frozen=True)
class GroupNorm(Operation):
    name = "group_norm"
    groups: int
    eps: float

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        _require_channels(inputs[0], inputs[1])
        channels = int(inputs[1].shape[0])
        require(
            self.groups > 0 and channels % self.groups == 0, f"{channels} channels do not make {self.groups} groups"
        )
        return inputs[0]

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        x = inputs[0] if inputs[0].rank > 2 else reshape(inputs[0], (*inputs[0].shape, 1))
        weight, bias = by_channel(inputs[1], x), by_channel(inputs[2], x)
        settings = {"axes": tuple(range(2, x.rank)), "epsilon": self.eps, "groups": self.groups}
        return reshape(x.apply("GroupNormalization", weight, bias, **settings), inputs[0].shape)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        """As PyTorch's exporter spells it, which more runtimes have than ONNX's own op."""
        x, weight, bias = inputs
        grouped = onnx.node("Reshape", x, onnx.sizes(0, self.groups, -1))
        ones, zeros = np.ones(self.groups, x.dtype), np.zeros(self.groups, x.dtype)
        normalized = onnx.node("InstanceNormalization", grouped, ones, zeros, epsilon=float(self.eps))
        column = onnx.sizes(-1, *[1] * (len(x.shape) - 2))
        y = onnx.node("Reshape", normalized, onnx.node("Shape", x))
        y = onnx.node("Mul", y, onnx.node("Reshape", weight, column))
        return onnx.node("Add", y, onnx.node("Reshape", bias, column))


@dataclass(frozen=True)
class BatchNorm(Operation):
    """Its last two inputs are the running mean and variance, which a training step updates as PyTorch does."""

    name = "batch_norm"
    eps: float
    momentum: float
    uses_batch_statistics: bool

    def for_inference(self) -> Operation:
        return replace(self, uses_batch_statistics=False)

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        _require_channels(inputs[0], inputs[3])
        return inputs[0]

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        x, mode = inputs[0], context.mode
        weight, bias, mean, variance = (along(vector, 1, x.rank) for vector in inputs[1:])
        is_training = {"file": self.uses_batch_statistics, "train": True, "frozen": False}[mode.batch_norm]
        is_training &= mode.purpose == "train"
        names = [context.buffer_name(position) for position in (3, 4)] if is_training else []
        for name, running in zip(names, inputs[3:], strict=False):
            mode.statistics.setdefault(name, running)  # also for a rank with no rows, since the others have some
        if not is_training or not x.size:
            return (x - mean) * (weight / (variance + self.eps).apply("Sqrt")) + bias

        settings = {"axes": (0, *range(2, x.rank)), "epsilon": self.eps}
        y, mean, variance = context.graph.emit_all("BatchNormalization", [x, weight, bias], settings)
        count = x.size // x.shape[1]
        unbiased_variance = variance * (count / (count - 1)) if count > 1 else variance
        with context.graph.scoped(phase="update"):
            for name, of_batch in zip(names, (mean, unbiased_variance), strict=True):
                of_batch = reshape(of_batch, x.shape[1:2])
                mode.statistics[name] = mode.statistics[name] * (1 - self.momentum) + of_batch * self.momentum
        return y

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        y = onnx.node("BatchNormalization", *inputs, epsilon=float(self.eps), momentum=float(1 - self.momentum))
        return onnx.mark(y) if self.uses_batch_statistics else y
