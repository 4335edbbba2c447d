"""The compiler's passes, in order."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benday.backends.backend import Backend
from benday.backends.executable import Executable
from benday.backends.store import StoreLayout
from benday.ir.access import Access, Value
from benday.ir.types import Array, Type
from benday.ir.verifier import verify_graph
from benday.patterns.driver import apply_rules
from benday.patterns.rule import Rule
from benday.planning.attention_statistics import keep_attention_statistics
from benday.planning.decompose import decompose
from benday.planning.lowering import Destination
from benday.planning.planner import Options, plan_graph
from benday.planning.recompute import droppable_bytes, recompute
from benday.planning.rounding import round_operands
from benday.planning.schedule import Schedule
from benday.planning.storage import Buffer
from benday.planning.verifier import verify_schedule
from benday.training.parallel.gathering import gather_weights
from benday.training.step import Program, build_program
from benday.training.step_spec import EntryPoint, StateKey, StepSpec

#: A plan that has to shrink aims this far below its arena's room, for the values that are rebuilt at one time.
MARGIN = 0.08
#: How often the share of recomputation is corrected by what the last plan took.
MOST_ATTEMPTS = 3
#: Recomputing everything is rarely the smallest plan, so that is looked for among these shares, from the first on.
HIGH_SHARES = (15 / 16, 31 / 32, 63 / 64)
LOWER_SHARES = (7 / 8, 3 / 4, 1 / 2)


@dataclass(frozen=True)
class Compilation:
    """All that decides an executable."""

    step_spec: StepSpec
    entry_point: EntryPoint
    types: Mapping[str, Type]  # of the batch's arrays
    rules: Sequence[Rule]
    options: Options
    backend: Backend
    known: Mapping[str, Array]  # the batch's arrays whose values decide a shape
    may_stream: bool = True  # if not, only recomputation can make a plan smaller


@dataclass
class Compiled:
    """What each stage of one compile has made."""

    program: Program
    schedule: Schedule
    executable: Executable
    applied: Counter[str]
    droppable_bytes: int
    recomputation: float


@contextmanager
def _without_collection() -> Iterator[None]:
    """Turn garbage collection off. Scanning the passes' many live objects would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def compile_call(given: Compilation, recomputation: float = 0) -> Compiled:
    """Compile an entry point. The backward pass recomputes the share `recomputation` of the activations it reads."""
    applied: Counter[str] = Counter()
    target = given.backend.target
    layout = StoreLayout.of(given.step_spec, target.alignment)
    simplify = partial(apply_rules, rules=given.rules, target=target, applied=applied)
    # Import, loss, patterns, autodiff and optimizer:
    program = build_program(given.step_spec, given.entry_point, given.types, given.known, simplify, target)
    simplify(program.graph)
    if target.attention_keeps_statistics:
        keep_attention_statistics(program.graph)
    droppable = droppable_bytes(program.graph)
    recompute(program.graph, recomputation, target, is_thrifty=given.step_spec.offloads)
    gather_weights(program, given.step_spec)
    verify_graph(program.graph, "autodiff, patterns, recomputation and gathering")
    decompose(program.graph, target)
    if target.rounds_operands_once and given.backend.low_precision is not None:
        round_operands(program.graph, given.backend.low_precision, target, program.rounded_copy_of)
    verify_graph(program.graph, "decomposition")
    schedule = _plan(program, layout, given.options)  # layout, fusion, order, in-placing, arena
    verify_schedule(schedule, given.options.is_atomic)
    executable = given.backend.compile(program, schedule, layout, given.step_spec.network.constants)
    if not given.may_stream:
        executable = replace(executable, streamable_bytes=0)
    return Compiled(program, schedule, executable, applied, droppable, recomputation)


def _size(compiled: Compiled) -> int:
    return compiled.executable.total_bytes


def _streamed_beyond(limit: int | None, compiled: Compiled) -> Compiled:
    """Return the plan as it is if it fits the limit, and else with its frozen weights streamed."""
    return replace(compiled, executable=compiled.executable.within(limit))


def compile_within(given: Compilation, limit: int | None) -> Compiled:
    """Return a plan that fits the limit or, if none does, the smallest.

    On a CPU, mapped weights stream first, since that costs little. Then activations are recomputed, as few as will do.
    A GPU streams only if recomputing is not enough.
    """
    plain = _streamed_beyond(limit, compile_call(given))
    if limit is not None and plain.executable.streams and not given.backend.streams_cheaply:
        has_room = plain.executable.stored_bytes + plain.executable.streamable_bytes < limit
        if has_room and _size(resident := compile_within(replace(given, may_stream=False), limit)) <= limit:
            return resident
    if limit is None or _size(plain) <= limit or not (droppable := plain.droppable_bytes):
        return plain
    # What is kept must fit the arena's room, and each byte that is dropped saves at most one.
    room = limit - (_size(plain) - plain.executable.packed_bytes)
    kept = min(droppable - (_size(plain) - limit), room) - MARGIN * room
    for _ in range(MOST_ATTEMPTS):
        if kept <= 0:
            break
        compiled = _streamed_beyond(limit, compile_call(given, 1 - kept / droppable))
        if _size(compiled) <= limit:
            return compiled
        kept -= _size(compiled) - limit + MARGIN * room
        del compiled  # a large model's plan takes tens of megabytes
    return smallest_plan(given, plain)


def smallest_plan(given: Compilation, plain: Compiled) -> Compiled:
    """Return the smallest plan found. `plain` recomputes nothing.

    The search does not depend on any limit, so this plan's size is a limit that works.
    """
    best = plain = _streamed_beyond(0, plain)
    if not plain.droppable_bytes:
        return plain
    # Recompute more and more, for as long as that helps.
    for share in HIGH_SHARES:
        compiled = _streamed_beyond(0, compile_call(given, share))
        if _size(compiled) >= _size(best):
            break
        best = compiled
    if best.recomputation > HIGH_SHARES[0]:
        return best
    # More did not help, so less may. Of two plans of one size, the one that recomputes less is faster.
    for share in LOWER_SHARES:
        compiled = _streamed_beyond(0, compile_call(given, share))
        if _size(compiled) <= _size(best) and _size(compiled) < _size(plain):
            best = compiled
        elif best is not plain:
            break
    return best


def _plan(program: Program, layout: StoreLayout, options: Options) -> Schedule:
    """Plan the graph. A state tensor's old and next values share one buffer."""
    owners: dict[Value, Buffer] = {}
    buffers: dict[StateKey, Buffer] = {}

    def access(key: StateKey, name: str) -> Access:
        place = layout.state_tensors.get(key) or layout.frozen[key[1]]
        if key not in layout.state_tensors and key[0] != "weight":  # a rounded copy
            place = place._replace(dtype=np.dtype(key[0]))
        if key not in buffers:
            buffers[key] = Buffer(
                "state" if key in layout.state_tensors else "frozen", place.size, key, address=place.offset
            )
        value = Value(name, place.dtype) if place.size else Value(name, place.dtype, "literal", 0)
        owners[value] = buffers[key]
        return Access(value, place.shape, place.strides)

    fed = zip(program.feeds, program.graph.inputs, strict=True)
    old = {feed.key: access(feed.key, tensor.name) for feed, tensor in fed if feed.is_stored}
    inputs = [old[feed.key] if feed.is_stored else None for feed in program.feeds]
    following = [Destination(access(key, f"next {old[key].value.name}"), old[key].value) for key in program.updated]
    kept = [None] * (len(program.graph.outputs) - len(following))
    return plan_graph(program.graph, inputs, [*kept, *following], owners, options)
