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
    """On a vector."""

    role = "joint"
    is_collective = True
    carried = 0


@register
class AllReduce(Collective):
    """The sum over the ranks."""

    def overwritten(self, op: Op) -> Sequence[int]:
        return (0,)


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
class GatherWeights(Arrival):
    """A bucket of weights, from the slices that the ranks keep. Its `subject` is that bucket's number."""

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
