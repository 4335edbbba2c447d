"""The compiler's passes, in order."""

import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from benday.ir.types import Array, Type
from benday.ir.verifier import verify_graph
from benday.loops.access import Access, Value
from benday.patterns.driver import apply_rules
from benday.patterns.pattern import Rule
from benday.planning.decompose import decompose
from benday.planning.lowering import Destination
from benday.planning.planner import Options, plan_graph
from benday.planning.recompute import LEVELS, droppable_bytes, recompute
from benday.planning.schedule import Schedule
from benday.planning.storage import Buffer
from benday.planning.verifier import verify_schedule
from benday.runtime.memory import State
from benday.training.recipe import Recipe, Request, SlotKey
from benday.training.step import Program, build_program

#: Dropping everything is rarely the smallest plan, so this many of the highest levels are tried before giving up.
LAST_RESORTS = 6


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    request: Request
    types: Mapping[str, Type]  # of the batch's arrays
    known: Mapping[str, Array]  # those of them whose values decide a shape
    state: State
    rules: Sequence[Rule]
    options: Options


@dataclass
class Compiled:
    program: Program
    schedule: Schedule
    applied: Counter[str]
    droppable_bytes: int
    total_bytes: int


@contextmanager
def _without_collection() -> Iterator[None]:
    """The passes make many objects that stay alive, and scanning them for garbage would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def compile_call(job: Job, recomputation: int = 0) -> Compiled:
    applied: Counter[str] = Counter()
    simplify = partial(apply_rules, rules=job.rules, applied=applied)
    # Import, loss, patterns, autodiff and optimizer:
    program = build_program(job.recipe, job.request, job.types, job.known, simplify)
    simplify(program.graph)
    droppable = droppable_bytes(program.graph)
    recompute(program.graph, recomputation)
    verify_graph(program.graph, "autodiff, patterns and recomputation")
    decompose(program.graph)
    verify_graph(program.graph, "decomposition")
    schedule = _plan(program, job.state, job.options)  # layout, fusion, order, in-placing, arena
    verify_schedule(schedule)
    total = job.state.size + schedule.arena_bytes + schedule.fixed_bytes(job.options.threads)
    return Compiled(program, schedule, applied, droppable, total)


def compile_within(job: Job, limit: int) -> Compiled:
    """The plan with the least recomputation that fits the limit or, if none does, the smallest found."""
    best = compile_call(job)
    excess, droppable = best.total_bytes - limit, best.droppable_bytes
    if excess <= 0 or not droppable:
        return best
    promising = [level for level in range(1, LEVELS + 1) if droppable * level >= excess * LEVELS]
    for level in dict.fromkeys((*promising, *range(LEVELS - LAST_RESORTS + 1, LEVELS + 1))):
        best = min(best, compile_call(job, level), key=lambda each: each.total_bytes)
        if best.total_bytes <= limit:
            break
    return best


def _plan(program: Program, state: State, options: Options) -> Schedule:
    """A slot's old and next values are two values in one buffer."""
    owners: dict[Value, Buffer] = {}
    buffers: dict[SlotKey, Buffer] = {}

    def access(key: SlotKey, name: str) -> Access:
        slot = state.slots[key]
        value = Value(name, slot.type.dtype) if slot.size else Value(name, slot.type.dtype, "literal", 0)
        owners[value] = buffers.setdefault(key, Buffer("state", slot.size, key, address=slot.address))
        return Access.dense(value, slot.type.shape, slot.order)

    fed = zip(program.feeds, program.graph.inputs, strict=True)
    old = {feed: access(feed, tensor.name) for feed, tensor in fed if isinstance(feed, tuple)}
    inputs = [old[feed] if isinstance(feed, tuple) else None for feed in program.feeds]
    following = [Destination(access(key, f"next {old[key].value.name}"), old[key].value) for key in program.updated]
    kept = [None] * (len(program.graph.outputs) - len(following))
    return plan_graph(program.graph, inputs, [*kept, *following], owners, options)
