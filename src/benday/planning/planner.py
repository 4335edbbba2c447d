"""The planning passes, in order, for a graph and then for each of its regions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benday.ir.access import Access, Value
from benday.ir.graph import Graph
from benday.ir.nodes import Binding, Control
from benday.ir.target import Target
from benday.planning.arena import pack
from benday.planning.dependencies import Kernel, link, link_data_flow, sort_kernels
from benday.planning.fusion import fuse
from benday.planning.inplace import candidate_finder, is_copy, live_bytes, place_in_place
from benday.planning.lowering import Destination, Lowered, lower
from benday.planning.order import choose_order
from benday.planning.output_aliasing import alias_outputs, order_output_aliases, tie_operands
from benday.planning.overlap import link_transfers, overlap
from benday.planning.schedule import Argument, Entry, Operand, Schedule
from benday.planning.storage import Buffer, Home, Storage
from benday.planning.waves import group_lifetimes, in_groups


@dataclass(frozen=True)
class Options:
    """The target of a plan, and the switches of the planning passes."""

    target: Target
    fuse: bool = True
    in_place: bool = True
    is_atomic: bool = True  # a call that fails a check leaves the state as it was


def plan_graph(
    graph: Graph,
    inputs: Sequence[Access | None],
    outputs: Sequence[Destination | None],
    owners: Mapping[Value, Buffer],
    options: Options,
) -> Schedule:
    """Plan a decomposed graph into a schedule. `owners` has the buffer of each value in `inputs` and `outputs`."""
    lowered = lower(graph, inputs, outputs, options.target)
    has_state = any(buffer.space == "state" for buffer in owners.values())
    kernels, commit = _kernels(lowered, has_state and options.is_atomic)
    order_output_aliases(kernels, lowered.output_aliases, commit)
    if options.fuse:
        kernels = fuse(kernels, options.target)

    given = [*filter(None, inputs), *(destination.access for destination in outputs if destination)]
    storage = Storage(_homes(lowered, graph, kernels, given, owners, options.target), kernels)
    tie_operands(storage, kernels)
    candidates = candidate_finder(lowered.accesses)
    alias_outputs(storage, lowered.output_aliases, commit, candidates)
    kernels = choose_order(storage, kernels)
    decisions = place_in_place(storage, kernels, candidates) if options.in_place else []
    kernels.sort(key=lambda kernel: (kernel.kind == "return", kernel.position))
    groups = in_groups(storage, overlap(storage, kernels), options.target)

    entries = []
    for group in groups:
        for kernel in group:
            entries.append(_entry(storage, kernel, options))
            entries[-1].joins_previous = kernel is not group[0]
    spans = group_lifetimes(storage, groups)
    spans |= {entry.workspace: (position, position) for position, entry in enumerate(entries) if entry.workspace}
    live = live_bytes(spans, len(entries))
    arena_bytes = pack(spans, int(live.max()))
    for position, entry in enumerate(entries):
        if entry.workspace:
            live[position] -= entry.workspace.size - max(body.lower_bound_bytes for body in entry.bodies)

    def operands(accesses: Sequence[Access]) -> list[Operand | None]:
        return [_operand(storage, access) if access.in_memory else None for access in accesses]

    placed = operands([lowered.accesses[tensor] for tensor in graph.inputs]), operands(lowered.results)
    return Schedule(entries, storage.homes, spans, arena_bytes, int(live.max()), *placed, lowered.accesses, decisions)


def _kernels(lowered: Lowered, has_state: bool) -> tuple[list[Kernel], Kernel | None]:
    """Return a kernel per node, with the edges that every order must keep, and the commit point if state changes."""
    kernels = [Kernel([node]) for node in lowered.nodes]
    end = Kernel([], "return")
    end.reads = [access for access in lowered.results if access.in_memory]
    end.reads += [output_alias.move.write for output_alias in lowered.output_aliases]
    link_data_flow([*kernels, end])

    moves = {kernel.nodes[0]: kernel for kernel in kernels}
    replaced_by = {
        output_alias.previous: moves[output_alias.move]
        for output_alias in lowered.output_aliases
        if output_alias.previous
    }
    for kernel in kernels:
        for read in kernel.reads:
            if read.value in replaced_by:
                link(kernel, replaced_by[read.value])
    commit = Kernel([], "commit") if has_state and lowered.output_aliases else None
    if commit:
        for kernel in kernels:
            if kernel.can_fail:
                link(kernel, commit)
        for output_alias in lowered.output_aliases:
            link(commit, moves[output_alias.move])
    link_transfers(kernels, commit)
    kernels.sort(key=lambda kernel: kernel.nodes[0].op.scope.position or 0)
    return sort_kernels([*([commit] if commit else []), *kernels, end]), commit


def _homes(
    lowered: Lowered,
    graph: Graph,
    kernels: Sequence[Kernel],
    given: Sequence[Access],
    owners: Mapping[Value, Buffer],
    target: Target,
) -> dict[Value, Home]:
    homes = {access.value: Home(owners[access.value], access, access) for access in given if access.in_memory}
    for home in homes.values():
        home.buffer.values.append(home.layout.value)
    used = [access for kernel in kernels for access in (*kernel.reads, *kernel.writes)]
    for access in (*(lowered.accesses[tensor] for tensor in graph.inputs), *used):
        value = access.value
        if value in lowered.constants and value not in homes:
            array = lowered.constants[value]
            whole = Access.dense(value, (array.size,))
            homes[value] = Home(Buffer("constant", array.nbytes, array, [value]), whole, whole)
        elif value not in homes and access.in_memory:
            layout = lowered.layouts[value]
            buffer = Buffer("arena", layout.size * value.dtype.itemsize, values=[value], alignment=target.alignment)
            homes[value] = Home(buffer, layout, layout)
    return homes


def _operand(storage: Storage, access: Access) -> Operand:
    return Operand(access, storage.physical(access), storage.buffer(access))


def _entry(storage: Storage, kernel: Kernel, options: Options) -> Entry:
    if kernel.kind == "wait":
        return Entry("wait", [], [], [], awaited=kernel.nodes[0])
    reads, writes = ([_operand(storage, access) for access in side] for side in (kernel.reads, kernel.writes))
    entry = Entry("kernel" if kernel.kind == "run" else kernel.kind, kernel.nodes, reads, writes, kernel.can_fail)
    if kernel.kind != "run":
        return entry
    if isinstance(kernel.nodes[0], Control):
        _plan_regions(storage, kernel.nodes[0], entry, options)
    elif kernel.role:
        entry.kind = "collective" if kernel.nodes[0].op.definition.is_collective else "transfer"
    elif is_copy(kernel):
        entry.copied_bytes = writes[0].physical.footprint * writes[0].physical.value.dtype.itemsize
    return entry


def _plan_regions(storage: Storage, node: Control, entry: Entry, options: Options) -> None:
    """Plan the regions of a loop or a branch. They come last, when the strides of what they borrow are final."""
    entry.kind, entry.count = ("if", 1) if node.count is None else ("repeat", node.count)
    entry.needed = _operand(storage, node.needed) if node.needed and node.needed.in_memory else None
    keys: dict[tuple[str, int], int] = {}

    def borrow(binding: Binding, owners: dict[Value, Buffer], buffers: dict[int, Buffer]) -> Access:
        access = (node.reads if binding.side == "read" else node.writes)[binding.position]
        inner_axes = range(binding.sliced, len(access.shape))
        if not access.in_memory:
            return access.select(inner_axes)
        operand = _operand(storage, access)
        key = keys.setdefault((binding.side, binding.position), len(keys))
        if key == len(entry.arguments):
            step = operand.physical.strides[0] * access.value.dtype.itemsize if binding.sliced else 0
            entry.arguments.append(Argument(operand, step))
        value = Value(access.value.name, access.value.dtype)
        if key not in buffers:
            is_temporary = operand.buffer.space == "arena" or operand.buffer.is_temporary
            always_runs = node.count is not None and not node.needed
            alignment = math.gcd(operand.alignment(options.target), entry.arguments[key].step)
            buffers[key] = Buffer("operand", key=key, alignment=alignment, is_temporary=is_temporary and always_runs)
        owners[value] = buffers[key]
        return operand.physical.select(inner_axes)._replace(value=value, offset=0)

    for region in node.regions:
        owners: dict[Value, Buffer] = {}
        buffers: dict[int, Buffer] = {}
        inputs = [borrow(binding, owners, buffers) for binding in node.inputs]
        carried = {b.position: access.value for b, access in zip(node.inputs, inputs, strict=True) if b.side == "write"}
        outputs = [
            Destination(borrow(output, owners, buffers), carried.get(output.position)) for output in node.outputs
        ]
        entry.bodies.append(plan_graph(region, inputs, outputs, owners, options))
    if size := max(body.arena_bytes for body in entry.bodies):
        entry.workspace = Buffer("arena", size, alignment=options.target.alignment)
