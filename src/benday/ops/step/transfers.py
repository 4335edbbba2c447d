"""Ops that the host runs in the background, which move vectors between the arena and a file or the other ranks.

The role of each tells the planner when it may run:

- An arrival has no operand, and starts somewhat before its result is needed.
- A departure changes the state, so it follows the commit point.
- Joint ones run on every rank in the order in which they were made, whatever the rank's shapes.
- The agreement is a joint one that follows every check and precedes the commit point.

An op with the attribute `window` shares so many bytes with the others of its type that are under way. Its attribute
`subject` tells the host what it moves.
"""

from collections.abc import Sequence

from benday.ir.access import Access
from benday.ir.definition import Attributes, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Exchange, Node, Role
from benday.ir.types import UINT8, Type
from benday.ops.base import Primitive

NOTHING = Type((0,), UINT8)


class HostOp(Primitive):
    """The base of transfers and collectives, which the host runs beside the kernels."""

    role: Role
    has_effect = True
    can_fold = can_merge = can_repeat = can_lower_precision = False
    readable = ("memory",)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [Exchange(op, list(reads), list(writes), self.role, ties=[(0, 0)] if self.overwritten(op) else [])]


class Arrival(HostOp):
    """A transfer with no operand, which brings in a vector of `length` elements of `dtype`."""

    role = "arrival"
    has_effect = False

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((attributes["length"],), attributes["dtype"])]


@register
class Fetch(Arrival):
    """Reads part of an offloaded tensor. Its `subject` is the two words of that one's key, and the first element."""


@register
class Store(HostOp):
    """Writes out the next value of what a `Fetch` with the same `subject` has read."""

    role = "departure"
    carried = 0

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [NOTHING]
