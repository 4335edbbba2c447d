"""Loops, and their gradient."""

from collections.abc import Callable, Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.nodes import Binding, Control, Node
from benday.ir.target import Target
from benday.ir.types import Array, Type, is_float, require, widened
from benday.ops.base import Primitive
from benday.ops.compose import cast, concat, flip, full, pick, unsqueeze, widen, zeros_like
from benday.ops.control_flow.branches import REGION_READABLE, call_region, or_zeros, without_unread_outputs
from benday.ops.control_flow.loop_products import factors_of, sum_over_loop, with_panels, worth_keeping

Body = Callable[[list[Tensor], list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


def scan(
    count: int,
    carried: Sequence[Tensor],
    scanned: Sequence[Tensor],
    fixed: Sequence[Tensor],
    build: Body,
    needed: Tensor | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Emit a loop. `build` maps (carried, one row of each scanned, fixed) to (next carried, rows to stack).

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
    attributes["histories"] = range(len(body.outputs) - len(own), len(body.outputs))
    if needed:
        body.add_input(needed.type)
        fixed, attributes = [*fixed, needed], attributes | {"stops_early": True}
    outputs = graph.emit_all("Scan", [*carried, *scanned, *fixed], attributes)
    return outputs[: len(carried)], outputs[len(carried) : len(carried) + len(stacked)]


def written_out(
    count: int, carried: Sequence[Tensor], scanned: Sequence[Tensor], fixed: Sequence[Tensor], build: Body
) -> tuple[list[Tensor], list[Tensor]]:
    """Unroll a loop: as `scan`, but with the ops of every iteration in the graph itself."""
    rows = []
    for iteration in range(count):
        carried, stacked = build(list(carried), [pick(tensor, 0, iteration) for tensor in scanned], list(fixed))
        rows.append([unsqueeze(tensor, 0) for tensor in stacked])
    return list(carried), [concat(stack, 0) for stack in zip(*rows, strict=True)]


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
    def parts(op: Op) -> tuple[slice, slice, slice]:
        """Return the slices of the op's inputs that are carried, scanned and fixed."""
        carried, end = op.attributes["carried"], op.attributes["carried"] + op.attributes["scanned"]
        return slice(carried), slice(carried, end), slice(end, None)

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        state, scanned, fixed = (arrays[part] for part in self.parts(op))
        stacks = [np.empty(*tensor.type) for tensor in op.outputs[len(state) :]]
        for iteration in range(op.attributes["count"]):
            results = call_region(
                op.attributes["body"], [*state, *(array[iteration, ...] for array in scanned), *fixed]
            )
            state = results[: len(state)]
            for stack, row in zip(stacks, results[len(state) :], strict=True):
                stack[iteration] = row
        return [*state, *stacks]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return _Reversal(op, backward).gradients()

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        carried = op.attributes["carried"]
        if not op.attributes["count"]:
            return [*op.inputs[:carried], *map(zeros_like, op.outputs[carried:])]
        return without_unread_outputs(op, carried)

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        if trimmed := self.decompose(op):
            return trimmed
        if not target.most_rows_for_panels or op.attributes["count"] < 2 or "stops_early" in op.attributes:
            return None
        body, (carried, scanned, fixed) = op.attributes["body"], self.parts(op)
        # The panels are limited to the size of the stacks, so memory at most doubles.
        budget = sum(tensor.size for tensor in (*op.inputs[scanned], *op.outputs[carried.stop :]))
        panels = with_panels(body, dict(zip(body.inputs[fixed], op.inputs[fixed], strict=True)), budget, target)
        return op.graph.emit_all(op.type, [*op.inputs, *panels], op.attributes) if panels else None

    def overwritten(self, op: Op) -> Sequence[int]:
        return range(op.attributes["carried"])

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return reads[output].order if output < op.attributes["carried"] else super().order(op, reads, output)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        carried, scanned, _ = (range(len(reads))[part] for part in self.parts(op))
        inputs = [Binding("write" if i in carried else "read", i, i in scanned) for i in range(len(reads))]
        outputs = [Binding("write", i, i not in carried) for i in range(len(writes))]
        ties = [(i, i) for i in carried]
        count, needed = op.attributes["count"], reads[-1] if "stops_early" in op.attributes else None
        return [Control(op, list(reads), list(writes), op.regions, inputs, outputs, count, needed, ties=ties)]


class _Reversal:
    """A loop in reverse, which differentiates each iteration from what that began with and from what was kept of it."""

    def __init__(self, op: Op, backward: Backward) -> None:
        self.op = op
        carried, scanned, self.fixed = (range(len(op.inputs))[part] for part in Scan.parts(op))
        self.flowing = [i for i in carried if is_float(op.inputs[i].dtype)]
        self.by_row, self.summed = ([i for i in part if backward.wanted[i]] for part in (scanned, self.fixed))
        self.finals = or_zeros([backward.gradients[i] for i in self.flowing], [op.inputs[i] for i in self.flowing])
        self.reversal = [0] if carried else []  # with nothing carried, the iterations are independent
        seeded = {i: g for i, g in enumerate(backward.gradients) if i >= len(carried) and g is not None}
        histories = [op.outputs[i] for i in op.attributes["histories"]]
        kept = self._keep(sum(tensor.size for tensor in op.attributes["body"].inputs[: len(carried) + len(scanned)]))

        #: One iteration. Its inputs are the gradients that flow, a row of each stack, and what is fixed.
        self.step = step = Graph(op.graph.scope)
        state = [step.add_input(final.type) for final in self.finals]
        stacks = [*seeded.values(), *histories, *(op.inputs[i] for i in scanned), *(op.outputs[i] for i in kept)]
        rows = [step.add_input(Type(stack.shape[1:], stack.dtype)) for stack in stacks]
        self.stacks = dict(zip(rows, stacks, strict=True))
        arguments = rows[len(seeded) : len(rows) - len(kept)] + [step.add_input(op.inputs[i].type) for i in self.fixed]
        outputs = step.inline(op.attributes["body"], arguments)
        sources = [arguments[i] for i in (*self.flowing, *self.by_row, *self.summed)]
        found = backward.sweep([outputs[i] for i in (*self.flowing, *seeded)], [*state, *rows[: len(seeded)]], sources)
        step.add_outputs(or_zeros(found, sources))
        for position, row in zip(kept, rows[len(rows) - len(kept) :], strict=True):
            step.substitute(outputs[position], row)
        step.prune()

    def _keep(self, budget: int) -> range:
        """Make the forward loop also stack its products, at most doubling what is kept.

        Return the positions of those outputs.
        """
        op, body = self.op, self.op.attributes["body"]
        kept, start = worth_keeping(body, budget), len(op.outputs)
        body.add_outputs(kept)
        op.outputs += [
            Tensor(op.graph, Type((op.attributes["count"], *tensor.shape), tensor.dtype), op) for tensor in kept
        ]
        return range(start, len(op.outputs))

    def gradients(self) -> Gradients:
        op, step, flowing = self.op, self.step, len(self.flowing)
        results = dict(zip((*self.flowing, *self.by_row, *self.summed), step.outputs, strict=True))
        factors = {i: factors_of(results[i]) for i in self.summed}
        inside = [i for i in self.summed if not factors[i]]
        wanted = [*(results[i] for i in self.by_row), *(tensor for listed in factors.values() for tensor in listed)]
        stacked = [tensor for tensor in dict.fromkeys(wanted) if tensor not in self.stacks]
        step.take_outputs()
        step.add_outputs([*(results[i] for i in (*self.flowing, *inside)), *stacked])
        step.prune()
        read = dict.fromkeys([row for row in self.stacks if row.uses] or list(self.stacks)[:1])  # a loop needs an input
        step.inputs = [operand for operand in step.inputs if operand in read or operand not in self.stacks]

        def iteration(
            state: list[Tensor], rows: list[Tensor], fixed: list[Tensor]
        ) -> tuple[list[Tensor], list[Tensor]]:
            made = [*state, *rows, *fixed][0].graph.inline(step, [*state[:flowing], *rows, *fixed])
            sums = [state[i] + widen(made[i]) for i in range(flowing, len(state))]
            return [*made[:flowing], *sums], made[len(state) :]

        state = [*self.finals, *(full(op.graph, op.inputs[i].shape, 0, widened(op.inputs[i].dtype)) for i in inside)]
        rows = [flip(self.stacks[row], self.reversal) for row in read]
        state, new = scan(op.attributes["count"], state, rows, [op.inputs[i] for i in self.fixed], iteration)
        stacks = self.stacks | {row: flip(tensor, self.reversal) for row, tensor in zip(stacked, new, strict=True)}
        found = dict(zip((*self.flowing, *inside), state, strict=True)) | {i: stacks[results[i]] for i in self.by_row}
        found |= {i: sum_over_loop(results[i], stacks) for i in self.summed if factors[i]}
        return [cast(found[i], tensor.dtype) if i in found else None for i, tensor in enumerate(op.inputs)]
