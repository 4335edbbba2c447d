"""A kernel's nodes as they lie in memory, and what makes two kernels the same."""

from collections.abc import Hashable

from benday.ir.access import Access, Value
from benday.ir.nodes import Node
from benday.planning.schedule import Entry, Operand


class Placed:
    """A schedule's entry, with the logical accesses of its nodes mapped to their physical places in memory."""

    def __init__(self, entry: Entry) -> None:
        self.entry, by_access = entry, {operand.logical: operand for operand in (*entry.reads, *entry.writes)}
        logical = {access: None for node in entry.nodes for access in node.reads + node.writes}
        #: For each access of its nodes, in an order that equal kernels share. None for one that is not in memory.
        self.operands: list[Operand | None] = list(map(by_access.get, logical))
        self._physical = {access: by_access[access].physical if access in by_access else access for access in logical}

    @property
    def nodes(self) -> list[Node]:
        return [node.with_accesses(self._physical.__getitem__) for node in self.entry.nodes]

    @property
    def stored(self) -> list[Access]:
        return [write.physical for write in self.entry.writes]

    def position_of(self, pointer: Access) -> int:
        """Return the position in `operands` of an operand that begins where `pointer` does."""
        if pointer in (accesses := list(self._physical.values())):
            return accesses.index(pointer)
        return [(access.value, access.offset) for access in accesses].index((pointer.value, pointer.offset))

    def operand_at(self, position: int) -> Operand:
        operand = self.operands[position]
        assert operand is not None
        return operand

    def description(self) -> Hashable:
        """Return a key that covers all that the kernel's procedure is built from.

        Accesses and values are numbered, and offsets in memory are left out.
        """
        entry, placed = self.entry, self._physical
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
            (type(node), node.operation, *map(numbers.__getitem__, node.reads + node.writes)) for node in entry.nodes
        )
        return tuple(described), tuple(nodes), tuple(numbers[write.logical] for write in entry.writes)
