"""Rows of token ids, end to end. A few lie in memory, and many in a memory-mapped file."""

import mmap
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from benday.base.platforms import advise
from benday.data.caching.scratch import MOST_BYTES_IN_MEMORY, ScratchFile
from benday.ir.types import INT32, INT64, Array, DType

IDS_PER_WRITE = 1 << 14
ROWS_PER_READ = 256
#: Reading a row maps the pages around it too, which count as the process's memory until they are released.
SCATTERED_ROWS_PER_RELEASE = 16


@dataclass(frozen=True, eq=False)
class RaggedRows:
    """Stands for an array whose objects are the rows. A selection shares its ids."""

    ids: Array
    bounds: Array  # where each row starts, and the last one ends
    chosen: Array  # the rows that this selection has
    counts: Array  # how often each id occurs in all the rows
    mapping: mmap.mmap | None = None  # that `ids` lies in

    ndim: ClassVar[int] = 1
    dtype: ClassVar[DType] = np.dtype(object)

    @staticmethod
    def of(rows: "Iterable[Array] | RaggedRows") -> "RaggedRows":
        if isinstance(rows, RaggedRows):
            return rows
        writer = RaggedWriter()
        for row in rows:
            writer.add(row)
        return writer.finish()

    @staticmethod
    def of_texts(texts: Iterable[str]) -> "RaggedRows":
        """Return a row of UTF-8 bytes for each text."""
        return RaggedRows.of(np.frombuffer(text.encode(), np.uint8) for text in texts)

    def texts(self) -> list[str]:
        """Return what `of_texts` was given."""
        return [row.astype(np.uint8).tobytes().decode() for row in self]

    @property
    def lengths(self) -> Array:
        return (self.bounds[1:][self.chosen] - self.bounds[self.chosen]).astype(INT32)

    @property
    def largest_id(self) -> int:
        return max(len(self.counts) - 1, 0)

    @property
    def distinct_ids(self) -> list[int]:
        """The ids that occur in any row, chosen or not."""
        return list(map(int, np.flatnonzero(self.counts)))

    def __len__(self) -> int:
        return len(self.chosen)

    def __iter__(self) -> Iterator[Array]:
        return (np.frombuffer(bytearray(row), INT32) for row in self.as_bytes())

    def __getitem__(self, rows: Any) -> Any:
        selection = replace(self, chosen=np.atleast_1d(self.chosen[rows]))
        return next(iter(selection)) if isinstance(rows, int | np.integer) else selection

    def as_bytes(self) -> Iterator[bytes]:
        """Yield the bytes of each row as int32. For many rows, that is several times as fast as making arrays."""
        for first in range(0, len(self), ROWS_PER_READ):
            rows = self.chosen[first : first + ROWS_PER_READ]
            starts, stops = self.bounds[rows].astype(INT64), self.bounds[1:][rows].astype(INT64)
            begin, end = int(starts.min()), int(stops.max())
            if end - begin <= 2 * int((stops - starts).sum()):  # they lie close together
                span = self.read(begin, end).tobytes()
                offsets = ((positions - begin) * INT32.itemsize for positions in (starts, stops))
                yield from (span[start:stop] for start, stop in zip(*map(np.ndarray.tolist, offsets), strict=True))
            else:
                yield from self._scattered(starts.tolist(), stops.tolist())

    def _scattered(self, starts: list[int], stops: list[int]) -> Iterator[bytes]:
        for number, (start, stop) in enumerate(zip(starts, stops, strict=True), 1):
            row = self.ids[start:stop].astype(INT32).tobytes()
            if number % SCATTERED_ROWS_PER_RELEASE == 0 or number == len(starts):
                self._release_pages()
            yield row

    def read(self, start: int, stop: int, dtype: DType = INT32) -> Array:
        """Return a copy of a stretch of the ids, and leave none of the file in the process's memory."""
        ids = self.ids[start:stop].astype(dtype)
        self._release_pages()
        return ids

    def _release_pages(self) -> None:
        if self.mapping is not None:
            advise(self.mapping, "MADV_DONTNEED")


class RaggedWriter:
    """Collects rows one at a time, in bounded memory."""

    def __init__(self) -> None:
        self._storage = ScratchFile()
        self._pending = array("i")
        self._lengths = array("I")
        self._counts = np.zeros(0, INT64)

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, row: Array) -> None:
        self.add_joined(row, [len(row)])

    def add_joined(self, ids: Array, lengths: Iterable[int]) -> None:
        """Add several rows, whose ids are given end to end."""
        self._pending.frombytes(ids.astype(INT32).tobytes())
        self._lengths.extend(lengths)
        if len(self._pending) >= IDS_PER_WRITE:
            self._write_pending()

    def _write_pending(self) -> None:
        counts = np.bincount(np.asarray(self._pending), minlength=len(self._counts))
        counts[: len(self._counts)] += self._counts
        self._storage.append(self._pending.tobytes())
        self._pending, self._counts = array("i"), counts

    def finish(self) -> RaggedRows:
        self._write_pending()
        size = self._storage.size
        bounds = np.zeros(len(self) + 1, np.min_scalar_type(size // INT32.itemsize))
        np.cumsum(self._lengths, dtype=bounds.dtype, out=bounds[1:])
        chosen = np.arange(len(self), dtype=np.min_scalar_type(len(self)))
        if size > MOST_BYTES_IN_MEMORY:
            mapping = self._storage.mapped()
            return RaggedRows(np.frombuffer(mapping, INT32), bounds, chosen, self._counts, mapping)
        ids = np.empty(size // INT32.itemsize, np.min_scalar_type(len(self._counts)))
        for start in range(0, len(ids), IDS_PER_WRITE):  # piece by piece, so that there is no second copy
            piece = self._storage.read(start * INT32.itemsize, IDS_PER_WRITE * INT32.itemsize)
            ids[start : start + IDS_PER_WRITE] = np.frombuffer(piece, INT32)
        return RaggedRows(ids, bounds, chosen, self._counts)
