"""Rows of arrays, and the batches that are drawn from them."""

import hashlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.data.collation.batch_rows import BatchRows
from benday.data.collation.ragged import RaggedRows
from benday.ir.arrays import digested_parts
from benday.ir.types import INT32, INT64, Array

#: Holding out one of fewer groups of like rows than this would keep too much of the data from the model.
FEWEST_GROUPS = 10


class PackingTraits(NamedTuple):
    """What decides how much a model gains from sequence packing."""

    pads_attention: bool  # it saves nothing in its attention
    shares_prefixes: bool  # it computes once the tokens that rows begin with in common


@dataclass
class Dataset:
    """Arrays whose first axis counts rows. One with no axes goes into every batch as it is."""

    name: str
    arrays: dict[str, Array]

    def __post_init__(self) -> None:
        lengths = {key: len(array) for key, array in self.arrays.items() if array.ndim}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{key!r} has {length}" for key, length in lengths.items())
            raise InputError(f"The arrays of {self.name} differ in rows: {counts}. Give each one row per example.")
        if not len(self):
            raise InputError(f"{self.name} has no rows. Give each array a first axis with one row per example.")

    def __len__(self) -> int:
        return next((len(array) for array in self.arrays.values() if array.ndim), 0)

    def digest(self) -> str:
        """Return a digest of all that decides its batches."""
        summary = hashlib.sha256()
        for array in self.arrays.values():
            for part in _digested(array):
                summary.update(part)
        return summary.hexdigest()

    def arrange(self, passes: float) -> None:
        """Choose the shapes of its batches, for so many passes over it."""

    def packed(self, size: int, passes: float, traits: PackingTraits) -> "Dataset | None":
        """Return the same rows in batches that ask for sequence packing, if that saves time."""
        return None

    def with_scored_share(self, size: int) -> "Dataset":
        """Return the same batches, which also announce how few of their tokens have labels, if that saves time."""
        return self

    def describe(self, size: int) -> list[str]:
        """Return lines that tell the user about the dataset's batches."""
        return []

    def batch(self, rows: Array) -> dict[str, Array]:
        return {key: array[rows] if array.ndim else array for key, array in self.arrays.items()}

    def sample(self, rows: Array) -> dict[str, Array]:
        """Return a batch to look at. It may lack inputs that take a model to compute."""
        return self.batch(rows)

    def stream(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Yield the `batch` for each array of row numbers."""
        return map(self.batch, batches)

    def in_epoch(self, seed: int, epoch: int) -> "Dataset":
        """Return the dataset as that epoch of training sees it."""
        return self

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> BatchRows:
        """Return the row numbers of each batch. The last is short, or left out if batches must be `whole`."""
        order = np.arange(len(self)) if shuffle is None else shuffle.permutation(len(self))
        order = order.astype(INT32 if len(self) < 2**31 else INT64)
        return BatchRows.cut(order[: len(order) // size * size] if whole else order, size)

    def subset(self, rows: Array, name: str) -> "Dataset":
        return replace(self, name=name, arrays=Dataset.batch(self, rows))

    def row_hashes(self) -> Array:
        """Return a number for each row. Duplicate rows have equal ones, which are valid only in this process."""
        return hash_rows(*(array for array in self.arrays.values() if array.ndim))

    def input_hashes(self) -> Array:
        """Return a hash of each row's input: what the model is asked, whatever its answer should be."""
        inputs = [array for name, array in self.arrays.items() if array.ndim and name != "labels"]
        return hash_rows(*inputs) if inputs else self.row_hashes()

    @property
    def answers_are_texts(self) -> bool:
        """Whether rows with one input can still be told apart by more than a label."""
        return "labels" not in self.arrays

    @cached_property
    def groups(self) -> Array:
        """For each row, the number of its group: the rows with its input, which are no independent evidence.

        If there are few inputs and the answers are texts, as with many poems for one prompt, a group has duplicates.
        """
        groups = _numbered(self.input_hashes())
        if self.answers_are_texts and groups.max() + 1 < min(FEWEST_GROUPS, len(self)):
            return _numbered(self.row_hashes())
        return groups

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Return the rows that hold each integer array's least and greatest value.

        If any index is out of range, one of these is.
        """
        rows = []
        for array in self.arrays.values():
            if array.dtype.kind in "iu" and array.ndim and array.size:
                counted = np.where(np.isin(array, list(ignored)), 0, array) if ignored else array
                rows += [
                    int(position) // (array.size // len(array)) for position in (counted.argmin(), counted.argmax())
                ]
        return list(dict.fromkeys(rows))


def _digested(array: Array | RaggedRows) -> Iterator[bytes | memoryview]:
    """Yield what stands for an array in a digest. Each of its rows of tokens or files counts as an array."""

    @cache
    def header(size: int) -> bytes:
        return digested_parts(np.empty(size // INT32.itemsize, INT32))[0]

    if isinstance(array, RaggedRows):
        yield from (header(len(row)) + row for row in array.as_bytes())
        return
    for part in array if array.dtype.hasobject else [array]:
        yield from digested_parts(np.fromfile(part, np.uint8) if isinstance(part, Path) else part)


def hash_rows(*columns: Iterable[Array]) -> Array:
    """Return a 64-bit hash of each row of the columns, whose entries may be arrays of any length."""
    as_bytes = (
        column.as_bytes() if isinstance(column, RaggedRows) else (entry.tobytes() for entry in column)
        for column in columns
    )
    return hash_bytes(*as_bytes)


def hash_bytes(*columns: Iterable[bytes]) -> Array:
    return np.fromiter(map(hash, zip(*columns, strict=True)), np.int64)


def _numbered(hashes: Array) -> Array:
    """Number the distinct values in order of their first appearance, since a hash differs between processes."""
    dtype = np.min_scalar_type(len(hashes))  # np.unique's own indices would take more memory than short rows do
    places = np.searchsorted(distinct := np.unique(hashes), hashes).astype(dtype)
    first_rows = np.full(len(distinct), len(hashes), dtype)
    np.minimum.at(first_rows, places, np.arange(len(hashes), dtype=dtype))
    numbers = np.empty(len(distinct), dtype)
    numbers[np.argsort(first_rows)] = np.arange(len(distinct), dtype=dtype)
    return np.asarray(numbers[places])
