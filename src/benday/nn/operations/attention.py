"""Attention as one operation, whose causal band, window and segments take no memory for each pair of tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import INT64, require
from benday.nn.operations.elementwise import dropout_to_onnx
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType, empty_result
from benday.nn.operations.sizes import broadcast_shapes, is_same, may_be_same
from benday.ops.layers.attention import Form, attend


@dataclass(frozen=True)
class Attention(Operation):
    """(queries, keys, values, *operands). The first three are [..., heads, length, features].

    Keys and values may have fewer heads, each of which serves a group of the queries' heads. `operands` names the
    further inputs, which broadcast against the scores: a "bias" and an "offset" that are added to them, a boolean
    "mask" of the visible keys, and int32 "query_segments" and "key_segments" that must be equal. With
    "last_segments", a key belongs to all segments from its own to that one. `before` and `after` count the int32
    "query_positions" and "key_positions" if both are given, neither of which may exceed its token's index.
    """

    scale: float
    operands: tuple[str, ...] = ()
    #: How many positions a key may lie before and after its query. None is no limit.
    before: int | None = None
    after: int | None = None
    dropout: float = 0
    #: If it is not zero, each score becomes `softcap * tanh(score / softcap)` before anything is added to it.
    softcap: float = 0
    #: Whether a query that sees no key gives zeros. Otherwise the caller makes sure that there is none.
    allows_blind_queries: bool = False

    def for_inference(self) -> Operation:
        return replace(self, dropout=0)

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        queries, keys, values = (operand.shape for operand in inputs[:3])
        require(len(queries) == len(keys) == len(values) >= 2, "queries, keys and values need the same number of axes")
        require(may_be_same(queries[-1], keys[-1]), "queries and keys must have the same number of features")
        require(all(map(may_be_same, keys[:-1], values[:-1])), "keys and values may differ only in their last axis")
        require(all(map(may_be_same, queries[:-3], keys[:-3])), "queries and keys must have the same batch axes")
        if len(queries) > 2 and not is_same(queries[-3], keys[-3]):
            is_grouped = isinstance(keys[-3], int) and keys[-3] > 0 and may_be_same(queries[-3] % keys[-3], 0)
            require(is_grouped, "the keys' heads must divide the queries'")
        scores = (*queries[:-1], keys[-2])
        for operand in inputs[3:]:
            shape = broadcast_shapes(scores, operand.shape)
            fits = len(shape) == len(scores) and all(map(may_be_same, shape, scores))
            require(fits, f"a mask must broadcast to the shape of the scores, {list(scores)}")
        return TensorType((*queries[:-1], values[-1]), inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        queries, keys, values = inputs[:3]
        if not (queries.size and keys.size and values.size):
            return empty_result((*queries.shape[:-1], values.shape[-1]), inputs[:3])
        operands = dict(zip(self.operands, inputs[3:], strict=True))
        if "mask" in operands:
            operands["fill"] = queries.like(-math.inf)
        if self.dropout:
            operands["key"] = context.random_key()
        band = None
        if self.before is not None or self.after is not None:
            most_before, most_after = queries.shape[-2] - 1, keys.shape[-2] - 1
            before = most_before if self.before is None else min(self.before, most_before)
            band = -before, most_after if self.after is None else min(self.after, most_after)
        form = Form(self.scale, self.softcap, band, zero_for_nan=self.allows_blind_queries, dropout=self.dropout)
        return attend(queries, keys, values, form, **operands)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        queries, keys, values = inputs[:3]
        operands, rank = dict(zip(self.operands, inputs[3:], strict=True)), len(queries.shape)
        swap_last_axes = [*range(rank - 2), rank - 1, rank - 2]
        columns = onnx.node("Transpose", _for_each_head(onnx, keys, queries), perm=swap_last_axes)
        scores = onnx.node("Mul", onnx.node("MatMul", queries, columns), np.array(self.scale, queries.dtype))
        if self.softcap:
            cap = np.array(self.softcap, queries.dtype)
            scores = onnx.node("Mul", onnx.node("Tanh", onnx.node("Div", scores, cap)), cap)
        for name in ("bias", "offset"):
            if name in operands:
                scores = onnx.node("Add", scores, operands[name])

        masks = [operands["mask"].name] if "mask" in operands else []
        if self.before is not None or self.after is not None:
            masks.append(self._band_to_onnx(onnx, queries, keys, operands))
        if "last_segments" in operands:
            masks.append(onnx.node("GreaterOrEqual", operands["query_segments"], operands["key_segments"]))
            masks.append(onnx.node("LessOrEqual", operands["query_segments"], operands["last_segments"]))
        elif "query_segments" in operands:
            masks.append(onnx.node("Equal", operands["query_segments"], operands["key_segments"]))
        for is_visible in masks:
            scores = onnx.node("Where", is_visible, scores, np.array(-math.inf, queries.dtype))

        weights = onnx.node("Softmax", scores, axis=-1)
        if self.allows_blind_queries:
            weights = onnx.node("Where", onnx.node("IsNaN", weights), np.zeros((), queries.dtype), weights)
        return onnx.node("MatMul", dropout_to_onnx(onnx, weights, self.dropout), _for_each_head(onnx, values, queries))

    def _band_to_onnx(
        self, onnx: OnnxWriter, queries: OnnxValue, keys: OnnxValue, operands: Mapping[str, OnnxValue]
    ) -> str:
        if "query_positions" in operands:
            offsets = onnx.node("Sub", operands["key_positions"], operands["query_positions"])
            offsets = onnx.node("Cast", offsets, to=INT64)
        else:
            rows, columns = (onnx.node("Range", *map(onnx.scalar, (0, x.shape[-2], 1))) for x in (queries, keys))
            offsets = onnx.node("Sub", columns, onnx.node("Unsqueeze", rows, onnx.sizes(1)))
        limits = []
        if self.before is not None:
            limits.append(onnx.node("GreaterOrEqual", offsets, onnx.scalar(-self.before)))
        if self.after is not None:
            limits.append(onnx.node("LessOrEqual", offsets, onnx.scalar(self.after)))
        return limits[0] if len(limits) == 1 else onnx.node("And", *limits)


def _for_each_head(onnx: OnnxWriter, x: OnnxValue, queries: OnnxValue) -> str:
    """Repeat each head of the keys or values for its group of queries."""
    if len(x.shape) < 3 or is_same(x.shape[-3], queries.shape[-3]):
        return x.name
    heads, batch_axes = queries.shape[-3], len(x.shape) - 3
    grouped = onnx.node("Unsqueeze", x, onnx.sizes(-3))
    repeated = onnx.node("Expand", grouped, onnx.sizes(heads // x.shape[-3], 1, 1))
    return onnx.node("Reshape", repeated, onnx.sizes(*[0] * batch_axes, heads, -1, x.shape[-1]))
