"""Builds and prints each distinct kernel once. A model's layers differ only in where their operands lie."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from benday.backends.codegen.c_source import function_body
from benday.backends.commands import Launch
from benday.backends.cpu.kernels import build_procedure
from benday.ir.access import Access, Value
from benday.planning.schedule import Entry


class KernelBuilder:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        #: Each launch, and which of its entry's accesses its operands are.
        self._built: dict[Hashable, tuple[Launch, list[int]]] = {}

    def launch(self, entry: Entry) -> Launch:
        operands = {operand.logical: operand for operand in (*entry.reads, *entry.writes)}
        accesses = list(dict.fromkeys(each for node in entry.nodes for each in (*node.reads, *node.writes)))
        placed = {each: operands[each].physical if each in operands else each for each in accesses}
        key = _description(entry, placed)
        if key not in self._built:
            nodes = [node.with_accesses(placed.__getitem__) for node in entry.nodes]
            procedure, pointers = build_procedure(nodes, [each.physical for each in entry.writes], self._threads)
            launch = Launch(function_body(procedure), (), procedure.arguments, procedure.tasks, procedure.scratch_bytes)
            self._built[key] = launch, list(map(list(placed.values()).index, pointers))
        launch, positions = self._built[key]
        return replace(launch, operands=[operands[accesses[position]] for position in positions])


def _description(entry: Entry, placed: Mapping[Access, Access]) -> Hashable:
    """All that a procedure is built from. Accesses and values are numbered, and an offset in memory is left out."""
    numbers = {access: number for number, access in enumerate(placed)}
    values: dict[Value, int] = {}
    first_equal: dict[Access, int] = {}
    described = []
    for number, access in enumerate(placed.values()):
        value = access.value
        same = values.setdefault(value, number), first_equal.setdefault(access, number)
        own = None if value.kind == "memory" else (value.kind, repr(value.literal), access.offset)
        described.append((same, value.dtype, access.shape, access.strides, own))
    nodes = (
        (type(node), node.operation, *(numbers[each] for each in (*node.reads, *node.writes))) for node in entry.nodes
    )
    return tuple(described), tuple(nodes), tuple(numbers[each.logical] for each in entry.writes)
