"""Writes at positions that come from data. The indices are known to be in range."""

from collections.abc import Sequence
from typing import Any

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Function, Node, ScatterNode
from benday.ir.types import INT64, Array, DType, Type, require
from benday.ops.arrays.elementwise import TABLE
from benday.ops.arrays.indexing import gathered_shape, spread
from benday.ops.base import Primitive, common_dtype
from benday.ops.compose import along, cast, full, iota, reshape, where


@register
class ScatterAdd(Primitive):
    """Adds updates to the base where `Gather` would have read them. Its operands are (base, indices, updates)."""

    combine = "Add"

    def function(self, dtype: DType) -> Function:
        return TABLE[self.combine].function(dtype)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        base, index, updates = inputs
        require(updates.shape == gathered_shape(base, index, attributes["axis"]), "its updates do not fit its indices")
        return [Type(base.shape, common_dtype([base, updates]))]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        result = arrays[0].copy()
        combine: Any = TABLE[self.combine].numpy
        combine.at(result, _places(op, arrays[1]), arrays[2])
        return [result]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient, None, _at(op, backward.gradient)]

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        return None if op.inputs[2].size else op.inputs[:1]

    def overwritten(self, op: Op) -> Sequence[int]:
        return (0,)

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return reads[0].order

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        base, index, updates = reads
        old, spread_index = spread(base, index, op.attributes["axis"], updates.shape)
        new, _ = spread(writes[0], index, op.attributes["axis"], updates.shape)
        return [ScatterNode(op, [old, spread_index, updates], [new], self.function(op.output.dtype), ties=[(0, 0)])]


@register
class ScatterSet(ScatterAdd):
    """A scatter that overwrites. Of several updates to one place, the last stays."""

    def function(self, dtype: DType) -> Function:
        return Function("{1}")

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        result = arrays[0].copy()
        result[_places(op, arrays[1])] = arrays[2]
        return [result]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        (base, index, _), g, axis = op.inputs, backward.gradient, op.attributes["axis"]
        numbers = iota(op.graph, index.shape)
        last = full(op.graph, (base.shape[axis],), -1, INT64).apply("ScatterMax", index, numbers, axis=0)
        stays = last.apply("Gather", index, axis=0).apply("Equal", numbers)
        by_updates = where(reshape(stays, (*index.shape, *[1] * (base.rank - axis - 1))), _at(op, g), 0)
        return [where(along(last.apply("Less", 0), axis, base.rank), g, 0), None, by_updates]


def _places(op: Op, index: Array) -> Any:
    return (*[slice(None)] * op.attributes["axis"], index)


def _at(op: Op, x: Tensor) -> Tensor:
    return x.apply("Gather", op.inputs[1], axis=op.attributes["axis"])


def _count(op: Op, in_base: Tensor, in_updates: Tensor) -> Tensor:
    """Count, for each place, how many of the elements that meet there are marked."""
    base, updates = (cast(tensor, op.output.dtype) for tensor in (in_base, in_updates))
    return base.apply("ScatterAdd", op.inputs[1], updates, **op.attributes)


@register
class ScatterMax(ScatterAdd):
    """A scatter that keeps the largest of the elements that meet at each place."""

    combine = "Max"

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        """Pass the gradient to the elements that equal the result. Ties share it equally."""
        in_base, in_updates = op.inputs[0].apply("Equal", op.output), op.inputs[2].apply("Equal", _at(op, op.output))
        share = backward.gradient / _count(op, in_base, in_updates)
        return [where(in_base, share, 0), None, where(in_updates, _at(op, share), 0)]


@register
class ScatterMin(ScatterMax):
    """A scatter that keeps the smallest of the elements that meet at each place."""

    combine = "Min"


@register
class ScatterMul(ScatterAdd):
    """A scatter that multiplies the elements that meet at each place."""

    combine = "Mul"

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        """Scale each factor's gradient by the product of the other factors, without dividing by a zero."""
        base, index, updates = op.inputs
        is_zero = [tensor.apply("Equal", 0) for tensor in (base, updates)]
        factors = [where(flag, 1, tensor) for flag, tensor in zip(is_zero, (base, updates), strict=True)]
        zeros = _count(op, *is_zero)
        whole = backward.gradient * factors[0].apply("ScatterMul", index, factors[1], **op.attributes)

        def of_others(side: int, count: Tensor, product: Tensor) -> Tensor:
            return where(count.apply("Equal", cast(is_zero[side], count.dtype)), product / factors[side], 0)

        return [of_others(0, zeros, whole), None, of_others(1, _at(op, zeros), _at(op, whole))]
