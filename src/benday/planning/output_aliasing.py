"""Output aliasing: an output with a given place (a next weight, a carried value) is made there, not copied there."""

from collections.abc import Callable, Sequence
from functools import partial

from benday.ir.access import Access, Value
from benday.ir.nodes import Node
from benday.planning.dependencies import Kernel, require_order
from benday.planning.inplace import Candidates
from benday.planning.lowering import OutputAlias
from benday.planning.storage import Refusal, Storage

Step = Callable[[], Refusal]


def order_output_aliases(
    kernels: Sequence[Kernel], output_aliases: Sequence[OutputAlias], commit: Kernel | None
) -> None:
    """Before fusion, have an old value's readers precede the maker of the next, so that no fusion rules that out."""
    readers: dict[Value, list[Kernel]] = {}
    writers: dict[Value, list[Kernel]] = {}
    for kernel in kernels:
        for table, accesses in ((readers, kernel.reads), (writers, kernel.writes)):
            for access in accesses:
                table.setdefault(access.value, []).append(kernel)
    for output_alias in output_aliases:
        leaders = [
            *([commit] if commit else []),
            *(readers.get(output_alias.previous, ()) if output_alias.previous else ()),
        ]
        for maker in writers[output_alias.move.reads[0].value]:
            for leader in leaders:
                require_order(leader, maker)


def tie_operands(storage: Storage, kernels: Sequence[Kernel]) -> None:
    """Give each operand that a node changes in place the storage of its result.

    Lowering has made that operand a private copy with the result's layout.
    """
    for kernel in kernels:
        for node in kernel.nodes:
            for read, write in _ties(node):
                refusal = storage.unite(storage.homes[read.value].layout, storage.homes[write.value].layout)
                assert refusal is None, refusal
                storage.record_overwrite(kernel, read, write)


def _ties(node: Node) -> list[tuple[Access, Access]]:
    return [(node.reads[read], node.writes[write]) for read, write in node.ties if node.reads[read].in_memory]


def alias_outputs(
    storage: Storage, output_aliases: Sequence[OutputAlias], commit: Kernel | None, candidates: Candidates
) -> None:
    for output_alias in output_aliases:
        _alias_output(storage, output_alias, commit, candidates)


def _alias_output(storage: Storage, output_alias: OutputAlias, commit: Kernel | None, candidates: Candidates) -> None:
    ((move, _),) = storage.writers[output_alias.move.write.value]
    source = move.reads[0]
    finish = partial(storage.alias, move, anywhere=True)
    path = _path(storage, output_alias.previous, source.value, commit, candidates) if output_alias.previous else None
    if path is None or storage.attempt(*path, finish):
        storage.attempt(partial(_make_there, storage, move, output_alias.previous, commit), finish)


def _after(storage: Storage, commit: Kernel | None, kernel: Kernel) -> Refusal:
    return None if commit is None or storage.order(commit, kernel) else "it runs before the commit point"


def _path(
    storage: Storage, start: Value, goal: Value, commit: Kernel | None, candidates: Candidates
) -> list[Step] | None:
    """Return the shortest chain of kernels that could each overwrite the last one's result, from `start` to `goal`."""
    routes: dict[Value, list[Step]] = {start: []}
    frontier = [start]
    for value in frontier:
        for kernel in dict.fromkeys(kernel for kernel, _ in storage.readers[value]):
            if commit and not any(node.op.scope.phase == "update" for node in kernel.nodes):
                continue
            gate: Step = partial(_after, storage, commit, kernel)
            hops = [(read, write, [gate]) for node in kernel.nodes if node.ties for read, write in _ties(node)]
            for candidate in candidates(kernel):
                if candidate.read.value is value:
                    hops.append((candidate.read, candidate.write, [gate, partial(candidate.take, storage, True)]))
            for read, write, steps in hops:
                if read.value is value and write.value not in routes and len(storage.writers[write.value]) == 1:
                    routes[write.value] = [*routes[value], *steps]
                    frontier.append(write.value)
        if goal in routes:
            return routes[goal]
    return None


def _make_there(storage: Storage, move: Kernel, previous: Value | None, commit: Kernel | None) -> Refusal:
    """Have the source's writers write to the destination, once what lay there has been read."""
    (source,), (destination,) = move.reads, move.writes
    sharers = list(storage.buffer(source).values)
    if storage.buffer(source).space != "arena":
        return "it has already become another output"
    if refusal := storage.unite(source, destination, anywhere=True):
        return refusal
    for value in sharers:
        for writer in storage.writers[value]:
            readers = storage.readers[previous] if previous else []
            if refusal := _after(storage, commit, writer[0]) or storage.let_read_first(readers, writer):
                return refusal
    return None
