"""A table's columns. They live in a scratch file, so that a table may be larger than memory."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from benday.data.caching.scratch import ScratchFile

CELLS_PER_CHUNK = 256

Cell = TypeVar("Cell")


def in_chunks(items: Iterable[Cell], size: int = CELLS_PER_CHUNK) -> Iterator[list[Cell]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


class Column(Sequence[Cell]):
    """A sequence that is pickled in chunks, and is quick to go through in order.

    The columns of one table share their `storage`, since a wide table would run out of open files.
    """

    def __init__(self, cells: Iterable[Cell] = (), storage: ScratchFile | None = None) -> None:
        self._storage = storage or ScratchFile()
        self._spans: list[tuple[int, int]] = []  # the offset and size of each chunk
        self._length = 0
        self._last_read: tuple[int, Sequence[Cell]] = -1, ()
        for chunk in in_chunks(cells):
            self.add_chunk(chunk)

    def add_chunk(self, cells: Sequence[Cell]) -> None:
        """Append a chunk of cells. Only the last chunk may have fewer than `CELLS_PER_CHUNK`."""
        assert not self._length % CELLS_PER_CHUNK
        content = pickle.dumps(cells)
        self._spans.append((self._storage.append(content), len(content)))
        self._length += len(cells)

    def _chunk(self, number: int) -> Sequence[Cell]:
        cells: Sequence[Cell] = pickle.loads(self._storage.read(*self._spans[number]))
        return cells

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Cell]:
        for number in range(len(self._spans)):
            yield from self._chunk(number)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[number] for number in range(self._length)[row]]
        number, place = divmod(range(self._length)[row], CELLS_PER_CHUNK)
        if self._last_read[0] != number:
            self._last_read = number, self._chunk(number)
        return self._last_read[1][place]
