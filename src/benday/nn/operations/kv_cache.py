"""The operations of a decoding step on its KV cache, which `ops/layers/kv_cache.py` lays out."""

from collections.abc import Sequence
from dataclasses import dataclass

from benday.base.errors import ModelError
from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import FLOAT32
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.ops.control_flow.checks import checked_index
from benday.ops.layers import kv_cache


@dataclass(frozen=True)
class _OfDecoding(Operation):
    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        raise ModelError("A decoding step with a KV cache cannot be written as ONNX. Save the model itself.")


@dataclass(frozen=True)
class CheckedIndex(_OfDecoding):
    """(indices, a tensor). Passes the indices on, and stops the step at one that the tensor's `axis` lacks."""

    axis: int

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        indices, indexed = inputs
        return checked_index(indices, indexed.shape[self.axis])


@dataclass(frozen=True)
class VectorScales(_OfDecoding):
    """The scale with which each vector along the last axis is stored as int16."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].shape[:-1], FLOAT32)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return kv_cache.scales_of(inputs[0])


@dataclass(frozen=True)
class VectorCodes(_OfDecoding):
    """(vectors, their scales), as int16."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].shape, kv_cache.INT16)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return kv_cache.codes_of(*inputs)


@dataclass(frozen=True)
class StoreInCache(_OfDecoding):
    """(cache, new entries, rows, slots). The indices have been checked."""

    panel: int = 1

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        cache, new, rows, slots = inputs
        return kv_cache.stored_in(cache, new, rows, slots, self.panel)


@dataclass(frozen=True)
class RowsOfCache(_OfDecoding):
    """(cache, rows): the row of each of the batch's entries. The indices have been checked."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        cache, rows = inputs
        return TensorType((*rows.shape, *cache.shape[1:]), cache.dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return kv_cache.rows_of(*inputs)


@dataclass(frozen=True)
class StoreRows(_OfDecoding):
    """(cache, rows, a new row for each of the batch's entries). The indices have been checked."""

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return kv_cache.with_rows(*inputs)


@dataclass(frozen=True)
class CachedAttention(_OfDecoding):
    """Causal attention to a KV cache. `roles` names the operands, and a `window` of None is no limit."""

    roles: tuple[str, ...]
    scale: float
    softcap: float
    window: int | None
    panel: int

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        queries, _, values = inputs[:3]
        return TensorType((*queries.shape[:-1], values.shape[-1]), FLOAT32)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        capacity = inputs[1].shape[2]
        window = capacity if self.window is None else min(self.window, capacity)
        settings = {"roles": self.roles, "scale": self.scale, "window": window, "panel": self.panel}
        return context.graph.emit("CachedAttention", *inputs, **settings, cap=self.softcap)
