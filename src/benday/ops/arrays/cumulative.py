"""Running sums and products. A target with no kernel for them gets a loop."""

from collections.abc import Sequence

from benday.ir.access import Access
from benday.ir.definition import Backward, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import FusedKernel, Node
from benday.ir.types import widened
from benday.ops.base import Primitive
from benday.ops.compose import cast, flip, full, move_axis, widen
from benday.ops.control_flow.loops import scan


def running_total(x: Tensor, axis: int, combine: str = "Add", start: float = 0) -> Tensor:
    """Combine each element with all those before it along `axis`. `start` is the identity of `combine`."""
    return x.apply("RunningTotal", axis=axis, combine=combine, start=start)


@register
class RunningTotal(Primitive):
    """A cumulative sum, or another cumulative `combine`, along `axis`. `running_total` builds it."""

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        if op.attributes["combine"] != "Add":
            return None
        axis = op.attributes["axis"]
        return [flip(running_total(flip(backward.gradient, [axis]), axis), [axis])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, (axis, combine, start) = op.inputs[0], (op.attributes[key] for key in ("axis", "combine", "start"))
        rows = move_axis(x, axis, 0)

        def step(before: list[Tensor], row: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            after = before[0].apply(combine, widen(row[0]))
            return [after], [cast(after, x.dtype)]

        first = full(x.graph, rows.shape[1:], start, widened(x.dtype))
        return [move_axis(scan(x.shape[axis], [first], [rows], [], step)[1][0], 0, axis)]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [FusedKernel(op, list(reads), list(writes))]
