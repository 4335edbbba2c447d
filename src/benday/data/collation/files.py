"""A dataset with a file for each row. Each is decoded when its batch is near, so memory does not grow with the data."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from benday.base.errors import InputError
from benday.data.collation.dataset import Dataset, hash_rows
from benday.data.processors.image import decoders
from benday.ir.types import Array

PATHS = "\0paths"
_Item = TypeVar("_Item")


@contextmanager
def _naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename!r} cannot be read: {error.strerror}. Fix or remove it.") from error


def started_ahead(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yield each item once the next one has been made, and has so started its work in other threads."""
    waiting: list[_Item] = []
    for item in items:
        waiting.append(item)
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting


@dataclass
class FileDataset(Dataset):
    """The base of the datasets of images and of sounds."""

    def decoded(self, row: int) -> Array:
        raise NotImplementedError

    def collated(self, rows: Array, decoded: Sequence[Array]) -> dict[str, Array]:
        raise NotImplementedError

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Return no rows: the labels were numbered for the model's head, so none is out of range."""
        return []

    def digest(self) -> str:
        with _naming_unreadable_files():
            return super().digest()

    def input_hashes(self) -> Array:
        """Return a hash of each file's contents, so that copies under other names count as one."""
        with _naming_unreadable_files():
            return hash_rows(np.fromfile(path, np.uint8) for path in self.arrays[PATHS])

    def batch(self, rows: Array) -> dict[str, Array]:
        return self.collated(rows, list(map(self.decoded, rows)))

    def stream(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Yield each batch. Other threads decode the next one while the caller works on this one."""
        with decoders() as pool:
            started = ((rows, pool.map(self.decoded, rows)) for rows in batches)
            for rows, decoded in started_ahead(started):
                yield self.collated(rows, list(decoded))
