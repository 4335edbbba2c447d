"""The operations of a mixture of experts, which `ops/layers/experts.py` defines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import INT64, require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType, empty_result
from benday.nn.operations.sizes import Size, may_be_same, smaller


@dataclass(frozen=True)
class DispatchTokens(Operation):
    """(tokens, sources, places): a row for each pair of a token and one of its experts."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        tokens, sources, _ = inputs
        return TensorType((*sources.shape, tokens.shape[1]), tokens.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return context.graph.emit("DispatchTokens", *inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("Gather", inputs[0], inputs[1])


@dataclass(frozen=True)
class CombineTokens(Operation):
    """(rows, sources, places): the sum of each token's rows."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        rows, _, places = inputs
        return TensorType((places.shape[0], rows.shape[1]), rows.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return context.graph.emit("CombineTokens", *inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return onnx.node("ReduceSum", onnx.node("Gather", inputs[0], inputs[2]), onnx.sizes(1), keepdims=0)


@dataclass(frozen=True)
class GroupedMatMul(Operation):
    """(x, matrices, offsets): each group of rows times its own matrix, or its transpose. No group has over `most_rows`.

    The matrices lie one below the other, as one matrix.
    """

    transposed: bool
    most_rows: Size

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        x, matrices, offsets = inputs
        sides = matrices.shape[0] // (offsets.shape[0] - 1), matrices.shape[1]
        depth, columns = sides[::-1] if self.transposed else sides
        require(may_be_same(x.shape[1], depth), f"the rows have {x.shape[1]} features, and the matrices take {depth}")
        return TensorType((x.shape[0], columns), x.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        x, matrices, offsets = inputs
        if not x.size:
            columns = matrices.shape[0] // (offsets.size - 1) if self.transposed else matrices.shape[1]
            return empty_result((0, columns), [x, matrices])
        return x.apply("GroupedMatMul", offsets, matrices, transposed=self.transposed, most_rows=int(self.most_rows))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        """Spell it as one batched product, over the blocks that `_Blocks` in ops/layers/experts.py describes."""
        x, matrices, offsets = inputs
        rows, groups = x.shape[0], offsets.shape[0] - 1
        size = (rows + groups - 1) // groups
        count = (rows + size - 1) // size + smaller(groups, rows) - 1
        numbers = onnx.node("Range", *map(onnx.scalar, (0, rows, 1)))
        starts, ends = (onnx.node("Slice", offsets, onnx.sizes(n), onnx.sizes(n + groups)) for n in (0, 1))
        has_ended = onnx.node("LessOrEqual", ends, onnx.node("Unsqueeze", numbers, onnx.sizes(1)))
        own_group, filled_before = (
            onnx.node("ReduceSum", onnx.node("Cast", is_counted, to=INT64), onnx.sizes(1), keepdims=0)
            for is_counted in (has_ended, onnx.node("And", has_ended, onnx.node("Less", starts, ends)))
        )
        places = onnx.node("Add", numbers, onnx.node("Mul", filled_before, onnx.scalar(size)))

        def scattered(length: Size, indices: str, values: str) -> str:
            zeros = onnx.node("Expand", np.zeros((), INT64), onnx.sizes(length))
            return onnx.node("ScatterElements", zeros, indices, values, reduction="max")

        # The places that no row has take the first one, and their results are never read.
        sources = onnx.node("Reshape", scattered(count * size, places, numbers), onnx.sizes(count, size))
        stack = onnx.node("Reshape", matrices, onnx.sizes(groups, -1, matrices.shape[1]))
        own = onnx.node("Gather", stack, scattered(count, onnx.node("Div", places, onnx.scalar(size)), own_group))
        own = onnx.node("Transpose", own, perm=[0, 2, 1]) if self.transposed else own
        products = onnx.node("MatMul", onnx.node("Gather", x, sources), own)
        return onnx.node("Gather", onnx.node("Reshape", products, onnx.sizes(count * size, -1)), places)
