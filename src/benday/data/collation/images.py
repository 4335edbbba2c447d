"""Images as a dataset. Each is decoded when its batch is near, so memory does not grow with the folder."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from benday.base.errors import InputError
from benday.data.collation.dataset import Dataset, hash_rows
from benday.data.processors.augmentation import varied
from benday.data.processors.image import ImageSettings, decoders
from benday.ir.types import Array

PATHS = "\0paths"


@contextmanager
def _naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename!r} cannot be read: {error.strerror}. Fix or remove it.") from error


@dataclass
class ImageDataset(Dataset):
    """A dataset of image paths, which decodes and augments the images as it makes each batch."""

    settings: ImageSettings
    changes: tuple[str, ...] = ()  # the augmentations, as `varied` takes them
    #: With a row's number, it decides that row's changes. Only an epoch of training has one.
    key: tuple[int, ...] = ()

    def in_epoch(self, seed: int, epoch: int) -> "ImageDataset":
        return replace(self, key=(seed, epoch)) if self.changes else self

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Return no rows: the labels were numbered for the model's head, so none is out of range."""
        return []

    def digest(self) -> str:
        with _naming_unreadable_files():
            return f"{super().digest()} {astuple(self.settings)}{''.join(self.changes)}"

    def input_hashes(self) -> Array:
        """Return a hash of each image file's contents, so that copies under other names count as one."""
        with _naming_unreadable_files():
            return hash_rows(np.fromfile(path, np.uint8) for path in self.arrays[PATHS])

    def _pixels(self, row: int) -> Array:
        random = np.random.default_rng([*self.key, row])
        vary = partial(varied, changes=self.changes if self.key else (), random=random)
        return self.settings.pixels(self.arrays[PATHS][row], vary)

    def _joined(self, rows: Array, pixels: Iterable[Array]) -> dict[str, Array]:
        others = {name: array for name, array in super().batch(rows).items() if name != PATHS}
        return {self.settings.input: np.stack(list(pixels))} | others

    def batch(self, rows: Array) -> dict[str, Array]:
        return self._joined(rows, map(self._pixels, rows))

    def stream(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Yield each batch. Other threads decode the next one while the caller works on this one."""
        with decoders() as pool:
            started = ((rows, pool.map(self._pixels, rows)) for rows in batches)
            for present, _ in pairwise(chain(started, [None])):
                assert present is not None
                yield self._joined(*present)
