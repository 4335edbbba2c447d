"""Reductions, running totals, and searches along an axis."""

from collections.abc import Callable, Iterable

from benday.importer.converters.indexing import element_positions
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT64, is_float, normalize_axis, require
from benday.ops.arrays.cumulative import running_total
from benday.ops.arrays.reductions import best_position
from benday.ops.compose import cast, flip, full, iota, move_axis, pad, reduce, reshape, squeeze, total, where, widen
from benday.ops.control_flow.loops import scan


def real(x: Tensor) -> Tensor:
    return widen(x) if is_float(x.dtype) else cast(x, FLOAT64)


def norm(x: Tensor, order: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the p-norm of that `order`, summing with `add_up`.

    Where all is zero, so is the gradient, as in PyTorch.
    """
    require(order > 0, f"p is {order}")
    if order == 1:
        return add_up(x.apply("Abs"))
    powers = add_up(x * x if order == 2 else x.apply("Abs").apply("Pow", order))
    is_zero = powers.apply("Equal", 0)
    safe = where(is_zero, 1, powers)
    return where(is_zero, 0, safe.apply("Sqrt") if order == 2 else safe.apply("Pow", 1 / order))


def _log_sum_exp(x: Tensor, axes: Iterable[int]) -> Tensor:
    largest = reduce("ReduceMax", x, axes).apply("Floor")  # any shift will do, and this one has no gradient
    shift = where((largest - largest).apply("IsNaN"), 0, largest)
    return total((x - shift).apply("Exp"), axes).apply("Log") + shift


#: Each takes x and the axes, and keeps them.
COMPOSITES: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: total(x.apply("Abs"), axes),
    "ReduceL2": lambda x, axes: norm(real(x), 2, lambda tensor: total(tensor, axes)),
    "ReduceSumSquare": lambda x, axes: total(x * x, axes),
    "ReduceLogSum": lambda x, axes: total(real(x), axes).apply("Log"),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(real(x), axes),
}


@converts("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", *COMPOSITES)
def reduction(node: OnnxNode) -> Tensor:
    x, op_type = node.x, node.proto.op_type
    given = node.setting("axes", 1) or ([] if node.get("noop_with_empty_axes") else range(x.rank))
    axes = [normalize_axis(axis, x.rank) for axis in given]
    if op_type not in COMPOSITES:
        return reduce(op_type, x, axes, bool(node["keepdims"]))
    y = cast(COMPOSITES[op_type](widen(x), axes), x.dtype)
    return y if node["keepdims"] else reshape(y, (n for axis, n in enumerate(x.shape) if axis not in axes))


@converts("ArgMax", "ArgMin")
def position_of_extremum(node: OnnxNode) -> Tensor:
    found = best_position(node.x, node.axis(), node.proto.op_type == "ArgMax", bool(node.get("select_last_index")))
    return found if node["keepdims"] else squeeze(found, node.axis())


@converts("TopK")
def top(node: OnnxNode) -> list[Tensor]:
    """Convert a TopK, with one pass over the axis for each of the k results."""
    x, axis = node.x, node.axis()
    count = node["k"] if node.opset < 10 else int(node.static(1).item())
    require(0 <= count <= x.shape[axis], f"k is {count}, and the axis has {x.shape[axis]} elements")

    def step(left: list[Tensor], _: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        found = best_position(fixed[0], axis, bool(node.get("largest", 1)), among=left[0])
        return [where(iota(found.graph, x.shape, axis).apply("Equal", found), False, left[0])], [squeeze(found, axis)]

    positions = move_axis(scan(count, [full(node.graph, x.shape, True, BOOL)], [], [x], step)[1][0], 0, axis)
    return [reshape(x, [x.size]).apply("Gather", element_positions(x, positions, axis), axis=0), positions]


@converts("CumSum", "CumProd")
def cumulative(node: OnnxNode) -> Tensor:
    axis = normalize_axis(int(node.static(1).item()), node.x.rank)
    combine, start = ("Add", 0) if node.proto.op_type == "CumSum" else ("Mul", 1)
    flipped = [axis] if node["reverse"] else []
    x = flip(node.x, flipped)
    return flip(
        running_total(pad(x, {axis: (1, -1)}, start) if node["exclusive"] else x, axis, combine, start), flipped
    )
