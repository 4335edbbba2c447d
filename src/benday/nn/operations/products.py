"""Matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass

from benday.base.errors import CompilerBugError
from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import require
from benday.nn.operations.experts import GroupedMatMul
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.sizes import Size, broadcast_shapes, may_be_same
from benday.ops.compose import reshape, transpose


def _require_one_type(inputs: Sequence[TensorType]) -> None:
    require(len({operand.dtype for operand in inputs}) == 1, "its operands must have one type; call .float() first")


@dataclass(frozen=True)
class MatMul(Operation):
    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        _require_one_type(inputs)
        left, right = inputs[0].shape, inputs[1].shape
        require(left and right, "it does not take a scalar")
        depth = right[-2] if len(right) > 1 else right[0]
        require(may_be_same(left[-1], depth), f"the first has {left[-1]} columns, and the second has {depth} rows")
        columns = right[-1:] if len(right) > 1 else ()
        return TensorType((*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("MatMul", inputs[1])

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("MatMul", *inputs)


@dataclass(frozen=True)
class Linear(Operation):
    """(x, weight), where the weight is [out_features, in_features]."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        _require_one_type(inputs)
        x, weight = inputs
        require(x.shape and len(weight.shape) == 2, "it needs an input with at least one axis, and a matrix")
        require(
            may_be_same(x.shape[-1], weight.shape[1]),
            f"the layer takes {weight.shape[1]} features, and its input has {x.shape[-1]}",
        )
        return TensorType((*x.shape[:-1], weight.shape[0]), x.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("MatMul", transpose(inputs[1], (1, 0)))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("MatMul", inputs[0], onnx.node("Transpose", inputs[1]))


def _decoded(tables: Sequence[IrTensor], in_features: int, bits: int, block: int) -> IrTensor:
    codes, scales, zeros = tables
    codes = reshape(codes, (codes.shape[0], codes.shape[1] * codes.shape[2]))
    return codes.apply("DecodeBlocks", scales, zeros, bits=bits, block=block, length=in_features, dtype=scales.dtype)


@dataclass(frozen=True)
class QuantizedLinear(Operation):
    """(x, codes, scales, zero points), where the weight is stored as `nn.adapters.blocks.Blocks` describes."""

    name = "linear"
    in_features: int
    bits: int
    block: int

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        x, _, scales, _ = inputs
        return Linear().output_type([x, TensorType((scales.shape[0], self.in_features), scales.dtype)])

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        x, *tables = inputs
        return x.apply("MatMul", transpose(_decoded(tables, self.in_features, self.bits, self.block), (1, 0)))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        settings = {"K": self.in_features, "N": inputs[1].shape[0], "bits": self.bits, "block_size": self.block}
        return onnx.node("MatMulNBits", *inputs, domain="com.microsoft", **settings)


@dataclass(frozen=True)
class DecodedWeight(Operation):
    """(codes, scales, zero points): the weight of `QuantizedLinear`, as [out_features, in_features]."""

    in_features: int
    bits: int
    block: int

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        _, scales, _ = inputs
        return TensorType((scales.shape[0], self.in_features), scales.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return _decoded(inputs, self.in_features, self.bits, self.block)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        shape = (self.in_features, self.in_features)
        identity = onnx.node("EyeLike", onnx.node("ConstantOfShape", onnx.sizes(*shape)))
        product = QuantizedLinear(self.in_features, self.bits, self.block)
        return onnx.node("Transpose", product.to_onnx(onnx, [OnnxValue(identity, shape, inputs[1].dtype), *inputs]))


@dataclass(frozen=True)
class QuantizedGroupedLinear(Operation):
    """(x, codes, scales, zero points, offsets): `QuantizedLinear` for the rows and the matrices of `GroupedMatMul`."""

    name = "linear"
    in_features: int
    bits: int
    block: int
    most_rows: Size

    @property
    def product(self) -> GroupedMatMul:
        return GroupedMatMul(transposed=True, most_rows=self.most_rows)

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        x, _, scales, _, offsets = inputs
        return self.product.output_type([x, TensorType((scales.shape[0], self.in_features), scales.dtype), offsets])

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        x, *tables, offsets = inputs
        return self.product.to_ir(context, [x, _decoded(tables, self.in_features, self.bits, self.block), offsets])

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        raise CompilerBugError("ONNX has no grouped product of quantized matrices, so they must be decoded first.")
