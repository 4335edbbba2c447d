"""Operations that read or write at positions which come from data. A position out of range stops the step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import BOOL, INT64, is_float, require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.nn.operations.sizes import Size
from benday.ops.compose import unsqueeze, where
from benday.ops.control_flow.checks import checked_index
from benday.ops.layers.sequence_packing import move_tokens


def _require_integers(indices: TensorType) -> None:
    require(not is_float(indices.dtype) and indices.dtype != BOOL, "indices must be integers; call .long() on them")


@dataclass(frozen=True)
class IndexSelect(Operation):
    """(table, indices). The indices' axes take the place of `axis`. The entry `padding_idx` gets no gradient."""

    name = "indexing"
    axis: int
    padding_idx: int | None = None

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        table, indices = inputs
        _require_integers(indices)
        return TensorType((*table.shape[: self.axis], *indices.shape, *table.shape[self.axis + 1 :]), table.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        table, indices = inputs[0], checked_index(inputs[1], inputs[0].shape[self.axis])
        rows = table.apply("Gather", indices, axis=self.axis)
        if self.padding_idx is None or context.mode.purpose != "train":
            return rows
        return where(unsqueeze(indices.apply("Equal", self.padding_idx), -1), rows.apply("Detach"), rows)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        rows = onnx.node("Gather", *inputs, axis=self.axis)
        return rows if self.padding_idx is None else onnx.mark(rows, fixed_row=self.padding_idx)


@dataclass(frozen=True)
class WrapIndices(Operation):
    """Indices into an axis of `size` elements, with the negative ones counted from its end."""

    name = "indexing"
    size: Size

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        _require_integers(inputs[0])
        return TensorType(inputs[0].shape, INT64)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return checked_index(inputs[0], int(self.size))

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        """Looking each one up in a range also has the runtime refuse those that are too large."""
        return onnx.node("Gather", onnx.node("Range", *map(onnx.scalar, (0, self.size, 1))), inputs[0])


@dataclass(frozen=True)
class IndexCopy(Operation):
    """(base, a vector of indices, new entries), along the first axis. Of several for one place, the last stays."""

    name = "index_copy"

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        base, indices, entries = inputs
        return base.apply("ScatterSet", checked_index(indices, base.shape[0]), entries, axis=0)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        base, indices, entries = inputs
        return onnx.node("ScatterND", base, onnx.node("Unsqueeze", indices, onnx.sizes(1)), entries)


@dataclass(frozen=True)
class MoveTokens(Operation):
    """(x, sources, destinations): from padded rows to one packed row, or back. See `ops.packing.MoveTokens`."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        x, sources, _ = inputs
        return TensorType((*sources.shape, *x.shape[2:]), x.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return move_tokens(*inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        x, sources, _ = inputs
        tokens = onnx.node("Reshape", x, onnx.sizes(-1, *x.shape[2:]))
        zeros = onnx.node("Expand", np.zeros((), x.dtype), onnx.sizes(1, *x.shape[2:]))
        return onnx.node("Gather", onnx.node("Concat", tokens, zeros, axis=0), sources)  # -1 finds the zeros


@dataclass(frozen=True)
class CopyTokens(MoveTokens):
    """(x, sources, first destinations): from a packed row to padded rows, several of which may have one token."""

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("CopyTokens", *inputs[1:])
