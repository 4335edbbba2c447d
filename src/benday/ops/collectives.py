"""Ops that exchange data between replicas, and the flat buckets that they exchange."""

from collections.abc import Sequence
from typing import Literal

from benday.ir.access import Access
from benday.ir.definition import Attributes, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Exchange, Node
from benday.ir.types import Type
from benday.ops.base import Primitive
from benday.ops.joining import Concat
from benday.ops.views import Slice


class Collective(Primitive):
    """On a vector. Every rank runs the collectives of a step in the order in which they were made."""

    can_merge = False  # all ranks must keep the same ones
    carried = 0

    def overwritten(self, op: Op) -> Sequence[int]:
        return (0,) if op.output.size == op.inputs[0].size else ()

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [Exchange(op, list(reads), list(writes), ties=[(0, 0)] if self.overwritten(op) else [])]


@register
class AllReduce(Collective):
    """The sum over the ranks."""


@register
class ReduceScatter(Collective):
    """This rank's equal share of the sum over `ranks` ranks."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((inputs[0].size // attributes["ranks"],), inputs[0].dtype)]


@register
class AllGather(Collective):
    """The shares of all `ranks` ranks, in order."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((inputs[0].size * attributes["ranks"],), inputs[0].dtype)]


@register
class Bucket(Concat):
    """Vectors end to end, always as a tensor of its own. `members` names them, so that searches can follow one."""

    can_merge = False

    def returns_operand(self, op: Op, position: int) -> bool:
        return False

    def member(self, op: Op, operand: Tensor) -> tuple[object, Literal["enters", "leaves"]]:
        return op.attributes["members"][op.inputs.index(operand)], "enters"


@register
class Unbucket(Slice):
    """The part of a bucket that belongs to `member`."""

    def returns_operand(self, op: Op, position: int) -> bool:
        return False

    def member(self, op: Op, operand: Tensor) -> tuple[object, Literal["enters", "leaves"]]:
        return op.attributes["member"], "leaves"
