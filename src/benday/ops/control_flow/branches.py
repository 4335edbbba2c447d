"""Branches, and what loops share with them. Regions capture nothing: all that a region reads is an input of its op."""

from collections.abc import Callable, Sequence

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Graph, Op, Tensor, evaluate
from benday.ir.nodes import Binding, Control, Node
from benday.ir.types import BOOL, Array, Type, require
from benday.ops.base import Primitive
from benday.ops.compose import zeros_like

REGION_READABLE = ("memory", "literal")  # a region cannot see the loop counters around it

Arm = Callable[[list[Tensor]], Sequence[Tensor]]


def call_region(region: Graph, arguments: Sequence[Array]) -> list[Array]:
    return evaluate(region.outputs, dict(zip(region.inputs, arguments, strict=True)))


def or_zeros(gradients: Gradients, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [zeros_like(tensor) if g is None else g for g, tensor in zip(gradients, tensors, strict=True)]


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
        return call_region(op.attributes["then" if arrays[0].item() else "otherwise"], arrays[1:])

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        seeded = {i: g for i, g in enumerate(backward.gradients) if g is not None}
        wanted = [i for i in range(1, len(op.inputs)) if backward.wanted[i]]

        def differentiated(region: Graph) -> Arm:
            def arm(tensors: list[Tensor]) -> list[Tensor]:
                seeds, arguments = tensors[: len(seeded)], tensors[len(seeded) :]
                outputs = seeds[0].graph.inline(region, arguments)
                sources = [arguments[i - 1] for i in wanted]
                return or_zeros(backward.sweep([outputs[i] for i in seeded], seeds, sources), sources)

            return arm

        results = branch(op.inputs[0], [*seeded.values(), *op.inputs[1:]], *map(differentiated, op.regions))
        found = dict(zip(wanted, results, strict=True))
        return [found.get(i) for i in range(len(op.inputs))]

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        if op.inputs[0].value is not None:
            return op.graph.inline(op.attributes["then" if op.inputs[0].value.item() else "otherwise"], op.inputs[1:])
        return without_unread_outputs(op, 0)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        inputs = [Binding("read", i) for i in range(1, len(reads))]
        outputs = [Binding("write", i) for i in range(len(writes))]
        return [Control(op, list(reads), list(writes), op.regions, inputs, outputs)]


def without_unread_outputs(op: Op, always: int) -> list[Tensor] | None:
    """Emit the op again, with only its first `always` outputs and those that are read.

    Return None if that is all of them.
    """
    kept = [i for i, tensor in enumerate(op.outputs) if i < always or tensor.uses]
    if len(kept) == len(op.outputs):
        return None
    for region in op.regions:
        region.keep_outputs(kept)
    found = dict(zip(kept, op.graph.emit_all(op.type, op.inputs, op.attributes), strict=True))
    return [found.get(i) or zeros_like(tensor) for i, tensor in enumerate(op.outputs)]
