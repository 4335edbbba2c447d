"""Which rows each batch of an epoch has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benday.ir.types import INT64, Array


@dataclass(frozen=True, eq=False)
class BatchRows(Sequence[Array]):
    """A sequence with an array of row numbers for each batch.

    The batches are slices of one array, since a million rows would make a list slow and large.
    """

    rows: Array  # cut into batches of `size`, the last of which may be short
    size: int
    order: Array  # in which those batches come

    @staticmethod
    def cut(rows: Array, size: int) -> "BatchRows":
        return BatchRows(rows, size, np.arange(-(-len(rows) // size)))

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return replace(self, order=self.order[index])
        start = int(self.order[index]) * self.size
        return self.rows[start : start + self.size]

    def __iter__(self) -> Iterator[Array]:
        return (self[number] for number in range(len(self)))

    def by_bucket(self, buckets: Array, size: int, shuffle: np.random.Generator | None) -> "BatchRows":
        """Return the same rows in batches that mostly have one bucket. `buckets` has that of each row."""
        return BatchRows.cut(self.rows[np.argsort(-buckets[self.rows], kind="stable")], size).shuffled(shuffle)

    def shuffled(self, shuffle: np.random.Generator | None) -> "BatchRows":
        return replace(self, order=self.order[shuffle.permutation(len(self))]) if shuffle else self

    @property
    def sizes(self) -> Array:
        return np.asarray(np.minimum(len(self.rows) - self.order * self.size, self.size))

    def reduce(self, operation: np.ufunc, by_row: Array) -> Array:
        """Combine a number of each row over each batch, as with `np.add` or `np.maximum`."""
        starts = np.arange(0, len(self.rows), self.size)
        return np.asarray(operation.reduceat(by_row[self.rows], starts, dtype=INT64)[self.order])
