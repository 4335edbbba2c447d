"""Splits a batch by rows, and joins what its parts yield.

The first part is built in the step's own graph, so its gradients begin the totals and nothing is filled with zeros.
Where the rows do not divide, it is the short one. The other parts are the iterations of one loop.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from benday.base.errors import InputError
from benday.base.options import option
from benday.ir.graph import Graph, Tensor
from benday.ir.traversal import traverse
from benday.ir.types import UINT64, RuleError, Type
from benday.ops.arrays.random import derive_key
from benday.ops.compose import arange, concat, reshape, take, unsqueeze
from benday.ops.control_flow.loops import scan, written_out
from benday.training.losses.gradient_cache import WHOLE
from benday.training.micro_batch import MicroBatch, MicroBatchContext
from benday.training.step_spec import StepSpec

KEY = ""  # stands for the random key among the names of a part's inputs


def split_inputs(step_spec: StepSpec, types: Mapping[str, Type]) -> dict[str, int]:
    """Return the number of rows of each input that has a row per example."""
    declared = {name: signature.shape for name, signature in step_spec.network.inputs.items()}
    dynamic = [name for name in types if types[name].shape and not isinstance((declared.get(name) or [None])[0], int)]
    dynamic = [name for name in dynamic if not name.startswith(WHOLE)]
    has_inputs = not declared.keys().isdisjoint(types)  # or else an objective makes them from other arrays
    if not any(name in declared or not has_inputs for name in dynamic):
        raise InputError(
            f"{option('micro_batches')} splits the first axis, but none of the inputs "
            f"{[n for n in types if n in declared]} has a dynamic one. Export the model with a dynamic batch axis."
        )
    rows = {name: types[name].shape[0] for name in dynamic}
    if len(set(rows.values())) > 1:
        raise InputError(
            f"{option('micro_batches')} splits the first axis, but the inputs differ in it: {rows}. Make them agree."
        )
    return rows


def build_micro_batches(
    build: Callable[[MicroBatchContext], MicroBatch],
    whole: MicroBatchContext,
    step_spec: StepSpec,
    types: Mapping[str, Type],
    take_gradients: Callable[[Mapping[str, Tensor]], None] | None = None,
) -> MicroBatch:
    """Build the passes over all micro-batches, and return their joined results.

    With `take_gradients` the loop is unrolled, and that function is called with each part's own gradients.
    """
    rows = split_inputs(step_spec, types)
    downstream = step_spec.network.dependents(rows)
    total_rows = next(iter(rows.values()))
    size = step_spec.micro_batch_rows(total_rows)
    iterations = (total_rows - 1) // size if total_rows else 0
    loop, note = (written_out, take_gradients) if take_gradients else (scan, lambda _: None)
    if not iterations:
        note((only := build(whole)).gradients)
        return only
    first_size, graph = total_rows - iterations * size, whole.graph
    for name in rows:
        if whole.outer(name).value is not None:
            raise InputError(f"The values of {name!r} decide a shape, so {option('micro_batches')} cannot split it.")

    def first_outer(name: str) -> Tensor:
        if name not in rows:
            return whole.outer(name)
        tensor = take(whole.outer(name), {0: range(first_size)})
        tensor.names.append(name)
        return tensor

    first = build(replace(whole, outer=first_outer, rows=first_size, is_whole_batch=False))
    note(dict(first.gradients))
    from_data = set(traverse(whole.outer(name) for name in rows))
    region, inputs = Graph(), {}

    def later_outer(name: str) -> Tensor:
        tensor = whole.key() if name == KEY else whole.outer(name)
        if tensor.value is not None:
            return region.constant(tensor.value)
        if name not in inputs:
            inputs[name] = region.add_input(
                Type((size, *tensor.shape[1:]), tensor.dtype) if name in rows else tensor.type, name
            )
            inputs[name].stand_for(tensor)
        return inputs[name]

    later = build(
        replace(whole, graph=region, outer=later_outer, key=lambda: later_outer(KEY), rows=size, is_whole_batch=False)
    )

    def has_rows(table: str, name: str) -> bool:
        ours, theirs = getattr(first, table)[name], getattr(later, table)[name]
        in_proportion = (
            ours.rank and ours.shape[0] * size == theirs.shape[0] * first_size and not theirs.shape[0] % size
        )
        return bool(ours in from_data or (name in downstream and in_proportion))

    # A tensor with rows is joined. The gradient of one without is summed, and its value is the same in every part.
    joined = [("outputs", name) for name in first.outputs if has_rows("outputs", name)]
    by_row = [name for name in first.sources if has_rows("sources", name)]
    joined += [("gradients", name) for name in first.gradients if name in by_row]
    summed = [("sums", name) for name in first.sums]
    summed += [("gradients", name) for name in first.gradients if name not in by_row]
    carried = [*summed, *(("statistics", name) for name in first.statistics)]
    region.add_outputs(getattr(later, table)[name] for table, name in (*carried, *joined))
    region.prune()
    scanned, fixed = [name for name in inputs if name in rows], [name for name in inputs if name not in rows]

    def body(state: list[Tensor], own: list[Tensor], shared: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        number, *slices = own
        given = dict(zip((*scanned, *fixed), (*slices, *shared), strict=True))
        given |= dict(zip(first.statistics, state[len(summed) :], strict=True))
        for name, tensor in given.items():
            tensor.names = inputs[name].names
            tensor.stand_for(inputs[name])
        if KEY in given:
            given[KEY] = derive_key(given[KEY], number + 1)
        results = number.graph.inline(region, [given[name] for name in inputs], faithfully=True)
        note({name: result for (table, name), result in zip(summed, results, strict=False) if table == "gradients"})
        for position, (running, term) in enumerate(zip(state[: len(summed)], results, strict=False)):
            with number.graph.scoped(term.producer.scope if term.producer else None, phase="backward"):
                results[position] = running.apply("Accumulate", term, 1, 1)
        return results[: len(carried)], results[len(carried) :]

    def later_rows(name: str) -> Tensor:
        rest = take(whole.outer(name), {0: range(first_size, total_rows)})
        return reshape(rest, (iterations, size, *rest.shape[1:]))

    with graph.scoped(name="micro-batches"):
        finals, stacks = loop(
            iterations,
            [getattr(first, table)[name] for table, name in carried],
            [arange(graph, iterations, UINT64), *map(later_rows, scanned)],
            [whole.key() if name == KEY else whole.outer(name) for name in fixed],
            body,
        )
        for (table, name), tensor in zip(carried, finals, strict=True):
            getattr(first, table)[name] = tensor
        for (table, name), stack in zip(joined, stacks, strict=True):
            getattr(first, table)[name] = _join(name, getattr(first, table)[name], stack)
    first.terms += iterations * later.terms
    for name in by_row:
        first.sources[name] = _whole_like(first.sources[name], later.sources[name], iterations)
    return first


def _whole_like(first: Tensor, later: Tensor, iterations: int) -> Tensor:
    """Return a stand-in with the type that the tensor has for the whole batch."""
    rows = first.shape[0] + iterations * later.shape[0] if first.rank else iterations + 1
    return Tensor(first.graph, Type((rows, *first.shape[1:]), first.dtype))


def _join(name: str, first: Tensor, stack: Tensor) -> Tensor:
    """Concatenate the parts' values along the first axis. A scalar becomes a vector with an element per part."""
    if not first.rank:
        return concat([unsqueeze(first, 0), stack], 0)
    try:
        return concat([first, reshape(stack, (stack.shape[0] * stack.shape[1], *stack.shape[2:]))], 0)
    except RuleError as error:
        raise InputError(
            f"The micro-batches' values of {name!r} cannot be joined on the first axis: {error}."
        ) from error
