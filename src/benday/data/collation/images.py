"""Images as a dataset."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np

from benday.data.collation.dataset import Dataset
from benday.data.collation.files import PATHS, FileDataset
from benday.data.processors.augmentation import varied
from benday.data.processors.image import ImageSettings
from benday.ir.types import Array


@dataclass
class ImageDataset(FileDataset):
    """A dataset of image paths, which decodes and augments the images as it makes each batch."""

    settings: ImageSettings
    changes: tuple[str, ...] = ()  # the augmentations, as `varied` takes them
    #: With a row's number, it decides that row's changes. Only an epoch of training has one.
    key: tuple[int, ...] = ()

    def in_epoch(self, seed: int, epoch: int) -> "ImageDataset":
        return replace(self, key=(seed, epoch)) if self.changes else self

    def digest(self) -> str:
        return f"{super().digest()} {astuple(self.settings)}{''.join(self.changes)}"

    def decoded(self, row: int) -> Array:
        random = np.random.default_rng([*self.key, row])
        vary = partial(varied, changes=self.changes if self.key else (), random=random)
        return self.settings.pixels(self.arrays[PATHS][row], vary)

    def collated(self, rows: Array, decoded: Sequence[Array]) -> dict[str, Array]:
        others = {name: array for name, array in Dataset.batch(self, rows).items() if name != PATHS}
        return {self.settings.input: np.stack(decoded)} | others
