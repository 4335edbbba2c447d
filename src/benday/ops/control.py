"""Loops and branches. Their regions capture nothing: all that a region reads is an input of its op."""

from collections.abc import Callable, Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Graph, Op, Tensor, evaluate
from benday.ir.nodes import Binding, Control, Node
from benday.ir.types import BOOL, Array, Type, is_float, require, widened
from benday.ops.base import Primitive
from benday.ops.compose import cast, flip, full, move_axis, widen, zeros_like

REGION_READABLE = ("memory", "literal")  # a region cannot see the loop counters around it

Body = Callable[[list[Tensor], list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def _call(region: Graph, arguments: Sequence[Array]) -> list[Array]:
    return evaluate(region.outputs, dict(zip(region.inputs, arguments, strict=True)))


def _or_zeros(gradients: Gradients, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(tensor) if g is None else g for g, tensor in zip(gradients, tensors, strict=True)]


def scan(
    count: int,
    carried: Sequence[Tensor],
    scanned: Sequence[Tensor],
    fixed: Sequence[Tensor],
    build: Body,
    needed: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop. `build` maps (carried, one row of each scanned, fixed) to (next carried, rows to stack).

    Returns the final carried values and the stacks. An int64 scalar `needed` promises that iterations past so many
    change nothing carried and stack rows whose values do not matter, so that they need not run.
    """
    graph = [*carried, *scanned, *fixed][0].graph
    body = Graph(graph.scope)
    own = [body.add_input(tensor.type) for tensor in carried]
    rows = [body.add_input(Type(tensor.shape[1:], tensor.dtype)) for tensor in scanned]
    following, stacked = build(own, rows, [body.add_input(tensor.type) for tensor in fixed])
    # The gradient needs what each iteration began with. Stacks that nothing reads are dropped before planning.
    body.add_outputs([*following, *stacked, *own])
    body.prune()
    attributes = {"body": body, "count": count, "carried": len(carried), "scanned": len(scanned)}
    if needed:
        body.add_input(needed.type)
        fixed, attributes = [*fixed, needed], attributes | {"stops_early": True}
    outputs = graph.emit_all("Scan", [*carried, *scanned, *fixed], attributes)
    return outputs[: len(carried)], outputs[len(carried) : len(carried) + len(stacked)]


def running_total(x: Tensor, axis: int, combine: str = "Add", start: float = 0) -> Tensor:
    """Each element combined with all those before it along `axis`."""
    rows = move_axis(x, axis, 0)

    def step(before: list[Tensor], row: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        after = before[0].apply(combine, widen(row[0]))
        return [after], [cast(after, x.dtype)]

    first = full(x.graph, rows.shape[1:], start, widened(x.dtype))
    return move_axis(scan(x.shape[axis], [first], [rows], [], step)[1][0], 0, axis)


@register
class Scan(Primitive):
    """Runs `body` `count` times. See `scan`, which builds it."""

    can_repeat = False
    readable = REGION_READABLE

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        body, count, carried = attributes["body"], attributes["count"], attributes["carried"]
        for first, following in zip(inputs[:carried], body.outputs, strict=False):
            require(first.type == following.type, f"a carried value changes from {first.type} to {following.type}")
        for tensor in inputs[carried : carried + attributes["scanned"]]:
            require(tensor.shape[0] == count, f"it runs {count} times, but scans shape {list(tensor.shape)}")
        stacks = [Type((count, *tensor.shape), tensor.dtype) for tensor in body.outputs[carried:]]
        return [*(tensor.type for tensor in inputs[:carried]), *stacks]

    @staticmethod
    def _parts(op: Op) -> tuple[slice, slice, slice]:
        carried, end = op.attributes["carried"], op.attributes["carried"] + op.attributes["scanned"]
        return slice(carried), slice(carried, end), slice(end, None)

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        state, scanned, fixed = (arrays[part] for part in self._parts(op))
        stacks = [np.empty(*tensor.type) for tensor in op.outputs[len(state) :]]
        for iteration in range(op.attributes["count"]):
            results = _call(op.attributes["body"], [*state, *(array[iteration, ...] for array in scanned), *fixed])
            state = results[: len(state)]
            for stack, row in zip(stacks, results[len(state) :], strict=True):
                stack[iteration] = row
        return [*state, *stacks]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        """A loop in reverse that computes each iteration again from what it began with, and differentiates it."""
        positions = range(len(op.inputs))
        carried, scanned, fixed = (positions[part] for part in self._parts(op))
        flowing = [i for i in carried if is_float(op.inputs[i].dtype)]
        by_row, summed = ([i for i in part if backward.wanted[i]] for part in (scanned, fixed))
        seeded = {i: g for i, g in enumerate(backward.gradients) if i >= len(carried) and g is not None}
        histories = op.outputs[len(op.outputs) - len(carried) :]

        def step(state: list[Tensor], rows: list[Tensor], shared: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            arguments = [*rows[len(seeded) :], *shared]
            outputs = arguments[0].graph.inline(op.attributes["body"], arguments)
            sources = [arguments[i] for i in (*flowing, *summed, *by_row)]
            seeds = [*state[: len(flowing)], *rows[: len(seeded)]]
            found = _or_zeros(backward.sweep([outputs[i] for i in (*flowing, *seeded)], seeds, sources), sources)
            sums = [state[i] + widen(found[i]) for i in range(len(flowing), len(state))]
            return [*found[: len(flowing)], *sums], found[len(state) :]

        finals = _or_zeros([backward.gradients[i] for i in flowing], [op.inputs[i] for i in flowing])
        reversal = [0] if carried else []  # with nothing carried, the iterations are independent
        rows = [flip(tensor, reversal) for tensor in (*seeded.values(), *histories, *(op.inputs[i] for i in scanned))]
        state = [*finals, *(full(op.graph, op.inputs[i].shape, 0, widened(op.inputs[i].dtype)) for i in summed)]
        state, stacks = scan(op.attributes["count"], state, rows, [op.inputs[i] for i in fixed], step)
        found = dict(
            zip((*flowing, *summed, *by_row), (*state, *(flip(each, reversal) for each in stacks)), strict=True)
        )
        return [cast(found[i], op.inputs[i].dtype) if i in found else None for i in positions]

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        carried = op.attributes["carried"]
        if not op.attributes["count"]:
            return [*op.inputs[:carried], *map(zeros_like, op.outputs[carried:])]
        return _without_unread_outputs(op, carried)

    def overwritten(self, op: Op) -> Sequence[int]:
        return range(op.attributes["carried"])

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return reads[output].order if output < op.attributes["carried"] else super().order(op, reads, output)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        carried, scanned, _ = (range(len(reads))[part] for part in self._parts(op))
        inputs = [Binding("write" if i in carried else "read", i, i in scanned) for i in range(len(reads))]
        outputs = [Binding("write", i, i not in carried) for i in range(len(writes))]
        ties = [(i, i) for i in carried]
        count, needed = op.attributes["count"], reads[-1] if "stops_early" in op.attributes else None
        return [Control(op, list(reads), list(writes), op.regions, inputs, outputs, count, needed, ties=ties)]


Arm = Callable[[list[Tensor]], Sequence[Tensor]]


def branch(condition: Tensor, operands: Sequence[Tensor], then: Arm, otherwise: Arm) -> list[Tensor]:
    regions = {}
    for key, build in (("then", then), ("otherwise", otherwise)):
        region = regions[key] = Graph(condition.graph.scope)
        region.add_outputs(build([region.add_input(tensor.type) for tensor in operands]))
        region.prune()
    return condition.graph.emit_all("If", [condition, *operands], regions)


@register
class If(Primitive):
    """(condition, *operands). Only the chosen region runs, in the gradient too, so the other cannot make a NaN."""

    can_repeat = False
    readable = REGION_READABLE

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        require(inputs[0].dtype == BOOL and inputs[0].size == 1, f"its condition is {inputs[0].type}, not one bool")
        then, otherwise = ([tensor.type for tensor in attributes[key].outputs] for key in ("then", "otherwise"))
        require(
            then == otherwise,
            f"its condition depends on data, and its branches yield different types: {', '.join(map(str, then))} "
            f"and {', '.join(map(str, otherwise))}",
        )
        return then

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return _call(op.attributes["then" if arrays[0].item() else "otherwise"], arrays[1:])

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        seeded = {i: g for i, g in enumerate(backward.gradients) if g is not None}
        wanted = [i for i in range(1, len(op.inputs)) if backward.wanted[i]]

        def differentiated(region: Graph) -> Arm:
            def arm(tensors: list[Tensor]) -> list[Tensor]:
                seeds, arguments = tensors[: len(seeded)], tensors[len(seeded) :]
                outputs = seeds[0].graph.inline(region, arguments)
                sources = [arguments[i - 1] for i in wanted]
                return _or_zeros(backward.sweep([outputs[i] for i in seeded], seeds, sources), sources)

            return arm

        results = branch(op.inputs[0], [*seeded.values(), *op.inputs[1:]], *map(differentiated, op.regions))
        found = dict(zip(wanted, results, strict=True))
        return [found.get(i) for i in range(len(op.inputs))]

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        if op.inputs[0].value is not None:
            return op.graph.inline(op.attributes["then" if op.inputs[0].value.item() else "otherwise"], op.inputs[1:])
        return _without_unread_outputs(op, 0)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        inputs = [Binding("read", i) for i in range(1, len(reads))]
        outputs = [Binding("write", i) for i in range(len(writes))]
        return [Control(op, list(reads), list(writes), op.regions, inputs, outputs)]


def _without_unread_outputs(op: Op, always: int) -> list[Tensor] | None:
    """The op again, with only its first `always` outputs and those that are read. None if that is all of them."""
    kept = [i for i, tensor in enumerate(op.outputs) if i < always or tensor.uses]
    if len(kept) == len(op.outputs):
        return None
    for region in op.regions:
        region.keep_outputs(kept)
    found = dict(zip(kept, op.graph.emit_all(op.type, op.inputs, op.attributes), strict=True))
    return [found.get(i) or full(op.graph, tensor.shape, 0, tensor.dtype) for i, tensor in enumerate(op.outputs)]
