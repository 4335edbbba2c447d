"""Walks over tensors, and the searches that patterns build on them."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal

from benday.ir.graph import Context, Op, Tensor

Direction = Literal["forward", "backward", "both"]
Order = Literal["breadth", "depth"]


def traverse(
    starts: Iterable[Tensor],
    direction: Direction = "forward",
    order: Order = "breadth",
    follow: Callable[[Op, Tensor, Tensor], object] | None = None,
    visit: Callable[[Tensor], object] | None = None,
) -> Iterator[Tensor]:
    """Yield each tensor that can be reached from `starts`, once.

    The walk crosses the edges that `follow` accepts, and goes no further from a tensor for which `visit` returns False.
    """
    pending, seen = deque(starts), set()
    while pending:
        tensor = pending.popleft()
        if tensor in seen:
            continue
        seen.add(tensor)
        goes_on = visit is None or visit(tensor) is not False
        yield tensor
        if goes_on:
            edges = (
                [] if direction == "backward" else [(op, output) for op in tensor.consumers for output in op.outputs]
            )
            if direction != "forward" and tensor.producer:
                edges += [(tensor.producer, operand) for operand in tensor.producer.inputs]
            neighbours = [x for op, x in edges if follow is None or follow(op, tensor, x)]
            if order == "breadth":
                pending.extend(neighbours)
            else:
                pending.extendleft(reversed(neighbours))


def _carried(tensor: Tensor, direction: Direction) -> Iterator[Tensor]:
    """Yield the tensors that carry this one's value. A walk that enters a bucket leaves it only by the same member."""
    members: set[object] = set()

    def follow(op: Op, current: Tensor, neighbour: Tensor) -> bool:
        operand = current if direction == "forward" else neighbour
        if (crossing := op.definition.member(op, operand)) is None:
            position = op.definition.carried_operand(op)
            return position is not None and op.inputs[position] is operand
        member, way = crossing
        if (way == "enters") == (direction == "forward"):
            members.add(member)
        return member in members or not members

    return traverse([tensor], direction, follow=follow)


def _is_wanted(op: Op, types: Collection[str], context: Context | None) -> bool:
    return op.type in types and context in (None, op.scope.context)


def find_consumers(tensor: Tensor, types: Collection[str], context: Context | None = None) -> list[Op]:
    """Return the ops of those types that read `tensor` or what carries it on, nearest first."""
    reached = _carried(tensor, "forward")
    return list(dict.fromkeys(op for x in reached for op in x.consumers if _is_wanted(op, types, context)))


def find_producers(tensor: Tensor, types: Collection[str], context: Context | None = None) -> list[Op]:
    """Return the ops of those types on the way that `tensor` came by, nearest first."""
    reached = _carried(tensor, "backward")
    return [x.producer for x in reached if x.producer and _is_wanted(x.producer, types, context)]


def weight_of(tensor: Tensor) -> Tensor | None:
    """Return the parameter that `tensor` is, or is a view or a cast of, or None if there is none."""
    reached = traverse([tensor], "backward", follow=lambda op, *_: op.definition.is_view or op.definition.is_conversion)
    return next((x for x in reached if x.is_parameter), None)
