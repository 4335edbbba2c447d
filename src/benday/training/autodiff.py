"""Reverse-mode differentiation. It visits only the ops that lie between a source and an output."""

from collections.abc import Sequence

from benday.base.errors import CompilerBugError, ModelError
from benday.ir.definition import Backward, Gradients
from benday.ir.graph import Op, Tensor, ancestors
from benday.ir.types import is_float
from benday.training.step_spec import GRADIENT


def differentiate(outputs: Sequence[Tensor], seeds: Gradients, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the gradients of `sources`, given those of `outputs`. None stands for zero, on both sides."""
    if not outputs:
        return [None] * len(sources)
    graph = outputs[0].graph
    involved = set(ancestors(outputs))
    ops = [op for op in graph.ordered() if op in involved]
    return _sweep(ops, outputs, seeds, sources)


def _sweep(
    ops: Sequence[Op], outputs: Sequence[Tensor], seeds: Gradients, sources: Sequence[Tensor]
) -> list[Tensor | None]:
    varying = set(sources)
    for op in ops:
        if not varying.isdisjoint(op.inputs):
            varying.update(tensor for tensor in op.outputs if is_float(tensor.dtype))

    partials: dict[Tensor, list[Tensor]] = {}

    def gradient_of(tensor: Tensor) -> Tensor | None:
        parts = partials.get(tensor)
        if parts and len(parts) > 1:
            latest = max((part.producer for part in parts if part.producer), key=lambda op: op.number, default=None)
            with tensor.graph.scoped(latest.scope if latest else None, phase="backward"):
                parts[:] = [tensor.graph.emit("Sum", *parts)]
                parts[0].stored_as = tensor.stored_as
        if parts and parts[0].producer and tensor.names and GRADIENT + tensor.name not in parts[0].names[-1:]:
            parts[0].names += [GRADIENT + name for name in reversed(tensor.names)]
        return parts[0] if parts else None

    for tensor, seed in zip(outputs, seeds, strict=True):
        if seed is not None:
            partials.setdefault(tensor, []).append(seed)
    for op in reversed(ops):
        gradients, wanted = (
            [gradient_of(tensor) for tensor in op.outputs],
            [operand in varying for operand in op.inputs],
        )
        if not any(wanted) or not any(gradients):
            continue
        with op.graph.scoped(op.scope._replace(phase="backward", position=None)):
            found = _apply_rule(op, Backward(gradients, wanted, differentiate))
        for tensor, gradient, is_wanted in zip(op.inputs, found, wanted, strict=False):
            if gradient is not None and is_wanted:
                if gradient.type != tensor.type:
                    raise CompilerBugError(f"The rule of {op!r} gives {gradient!r} as the gradient of {tensor!r}.")
                if gradient not in gradients:  # one that is only passed on keeps its own form
                    gradient.stored_as = tensor.stored_as
                partials.setdefault(tensor, []).append(gradient)
    return [gradient_of(tensor) for tensor in sources]


def _apply_rule(op: Op, backward: Backward) -> Gradients:
    """Return the gradients of an op's inputs.

    An op with no rule of its own is computed again as its decomposition, and that is differentiated.
    """
    found = op.definition.gradient(op, backward)
    if found is not None:
        return found
    stand_ins = [tensor.apply("Identity") for tensor in op.inputs]
    twin = op.graph.add_op(op.type, stand_ins, op.attributes)
    parts = op.definition.decompose(twin)
    if parts is None:
        raise ModelError(f"{op!r} has no gradient. Freeze the parameters that it depends on.")
    inner = ancestors(parts, within=lambda inner_op: inner_op.number > twin.number)
    sources = [tensor for tensor, wanted in zip(stand_ins, backward.wanted, strict=True) if wanted]
    results = dict(zip(sources, _sweep(inner, parts, backward.gradients, sources), strict=True))
    return [results.get(tensor) for tensor in stand_ins]
