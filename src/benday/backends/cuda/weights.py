"""A card's copies of the frozen weights and large constants, which the host keeps."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from benday.backends.cuda.driver import Card
from benday.backends.cuda.memory import CardMemory, Queue
from benday.backends.cuda.writer import ALIGNMENT
from benday.backends.executable import Borrowed, Executable
from benday.backends.store import StoreLayout, WeightStore
from benday.base.errors import MemoryLimitError
from benday.base.mapped import copied_out, release
from benday.base.sizes import round_up
from benday.ir.types import UINT8, Array
from benday.planning.schedule import CONSTANT_ALIGNMENT


class Copy(NamedTuple):
    """One form in which kernels read a weight."""

    name: str
    rounded_to: str  # a 16-bit type, or nothing for the weight's own
    skipped_bytes: int  # at its start, so that the part which is read is aligned

    @staticmethod
    def of(borrowed: Borrowed) -> "Copy":
        return Copy(borrowed.name, borrowed.rounded_to, borrowed.offset % CONSTANT_ALIGNMENT)

    def size(self, layout: StoreLayout, constants: Mapping[str, Array]) -> int:
        if place := layout.frozen.get(self.name):
            return place._replace(dtype=np.dtype(self.rounded_to or place.dtype)).size
        return constants[self.name].nbytes

    def content(self, store: WeightStore) -> Array:
        """Return its bytes on the host."""
        original = store.borrow(self.name)
        if not self.rounded_to:
            return original[self.skipped_bytes :]
        with np.errstate(over="ignore"):  # as a kernel would, it rounds to infinity
            return copied_out(original.view(store.layout.frozen[self.name].dtype), self.rounded_to).view(UINT8)


def bases_of(executable: Executable, addresses: Mapping[Copy, int]) -> list[int]:
    """Return an executable's base pointers: those of its borrowed weights, and zero for the others."""
    bases = [0] * executable.base_count
    for base, borrowed in executable.borrowed.items():
        copy = Copy.of(borrowed)
        bases[base] = addresses.get(copy, 0) + borrowed.offset - copy.skipped_bytes
    return bases


class _Resident(NamedTuple):
    original: Array  # which tells whether the weight has been replaced since
    block: CardMemory
    address: int


class CardWeights:
    """The copies that are on a card. They are made when an executable first needs them, and go if memory is short."""

    def __init__(self, card: Card, queue: Queue) -> None:
        self._card, self._queue = card, queue
        self._resident: dict[Copy, _Resident] = {}
        #: Replaced whenever copies go, so that an executable can tell whether its addresses still hold.
        self.version = object()

    @property
    def size(self) -> int:
        return sum(block.size for block in {resident.block for resident in self._resident.values()})

    def drop(self) -> None:
        self._resident, self.version = {}, object()

    def allocate(self, size: int) -> CardMemory:
        """Allocate memory for something else, if need be in the place of the copies."""
        try:
            return CardMemory(self._card, size)
        except MemoryLimitError:
            self.drop()
        return CardMemory(self._card, size)

    def addresses(self, copies: Collection[Copy], store: WeightStore) -> dict[Copy, int]:
        """Return where each copy lies, and make those that are missing. The card must be current."""
        self._drop_replaced(store)
        try:
            self._add_missing(copies, store)
        except MemoryLimitError:
            self.drop()  # those that only other executables read
            self._add_missing(copies, store)
        return {copy: self._resident[copy].address for copy in copies}

    def _drop_replaced(self, store: WeightStore) -> None:
        """Drop the copies of weights that have been set to other values since."""
        current = {copy: held for copy, held in self._resident.items() if held.original is store.borrow(copy.name)}
        if len(current) < len(self._resident):
            self._resident, self.version = current, object()

    def _add_missing(self, copies: Collection[Copy], store: WeightStore) -> None:
        """Put the missing copies into one block, since the driver rounds each allocation up to 2 MiB."""
        sizes = {
            copy: round_up(copy.size(store.layout, store.constants), ALIGNMENT)
            for copy in copies
            if copy not in self._resident
        }
        block = CardMemory(self._card, sum(sizes.values()))
        address = block.address
        for copy, size in sizes.items():
            content = copy.content(store)
            self._queue.copy_now("HtoD", address, content.ctypes.data, content.size)
            release(content)
            self._resident[copy] = _Resident(store.borrow(copy.name), block, address)
            address += size
