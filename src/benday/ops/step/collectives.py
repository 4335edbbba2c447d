"""Ops that exchange data between replicas, and the flat buckets that they exchange."""

from collections.abc import Sequence
from typing import Literal

from benday.ir.definition import Attributes, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import Type
from benday.ops.arrays.joining import Concat
from benday.ops.arrays.views import Slice
from benday.ops.step.transfers import NOTHING, Arrival, HostOp


class Collective(HostOp):
    """The base of the collective operations that all ranks run together on a vector."""

    role = "joint"
    is_collective = True
    carried = 0


@register
class AllReduce(Collective):
    """Sums a vector over the ranks, in place."""

    def overwritten(self, op: Op) -> Sequence[int]:
        return (0,)


@register
class ReduceScatter(Collective):
    """Sums a vector over `ranks` ranks, and yields this rank's equal shard of the sum."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((inputs[0].size // attributes["ranks"],), inputs[0].dtype)]


@register
class AllGather(Collective):
    """Joins the shards of all `ranks` ranks, in order."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((inputs[0].size * attributes["ranks"],), inputs[0].dtype)]


@register
class GatherWeights(Arrival):
    """Gathers a bucket of weights from the shards that the ranks keep. Its `subject` is that bucket's number."""

    is_collective = True


@register
class Agree(HostOp):
    """Stops the call on every rank if any has failed."""

    role = "agreement"
    is_collective = True

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [NOTHING]


@register
class Bucket(Concat):
    """Joins vectors end to end, always into a new tensor. `members` names them, so that searches can follow one."""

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
