"""A table's cells, packed. As objects, short ones would take thirty times the file's size."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

CELLS_PER_CHUNK = 256


class Column(Sequence[str]):
    """A column of text cells, pickled in chunks.

    It is quick to go through in order, and the pickles never leave the process.
    """

    def __init__(self, cells: Iterable[str] = ()) -> None:
        self._chunks: list[bytes] = []
        self._length = 0
        self._last: tuple[int, Sequence[str]] = -1, ()
        rest = iter(cells)
        while chunk := list(islice(rest, CELLS_PER_CHUNK)):
            self.extend(chunk)

    def extend(self, cells: Sequence[str]) -> None:
        """Append a chunk of cells. Only the last chunk may have fewer than `CELLS_PER_CHUNK`."""
        assert not self._length % CELLS_PER_CHUNK
        self._chunks.append(pickle.dumps(cells))
        self._length += len(cells)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        for chunk in self._chunks:
            yield from pickle.loads(chunk)

    def __getitem__(self, row: Any) -> Any:
        number, place = divmod(range(self._length)[row], CELLS_PER_CHUNK)
        if self._last[0] != number:
            self._last = number, pickle.loads(self._chunks[number])
        return self._last[1][place]
