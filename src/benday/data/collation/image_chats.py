"""Conversations with images as a dataset."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from benday.data.collation.dataset import hash_rows
from benday.data.collation.files import started_ahead
from benday.data.collation.image_tokens import AXIS_POSITIONS, IMAGE_FEATURES, IMAGE_OFFSETS, ImageCatalog
from benday.data.collation.texts import TOKENS, TextDataset
from benday.data.processors.image import decoders
from benday.ir.types import Array

#: `RaggedRows` with the numbers of each row's images.
IMAGE_NUMBERS = "\0image numbers"


class FrozenTower(Protocol):
    """A vision tower that does not train, and so can keep what it has computed."""

    width: int

    def has_features(self, number: int) -> bool: ...

    def features(self, numbers: Iterable[int], tiles_of: Callable[[int], Array]) -> Mapping[int, Array]:
        """Return the features of those images, [tokens, width], by their numbers."""


@dataclass(kw_only=True)
class ImageChatDataset(TextDataset):
    """A batch has its images' features or, if the tower is a part of the step, their tiles."""

    images: ImageCatalog
    tower: FrozenTower | None
    #: The tiles that each row of a batch is padded to, by its length bucket. So a bucket is still one shape.
    tile_counts: dict[int, int] = field(default_factory=dict)

    def digest(self) -> str:
        contents = " ".join(self.images.files[number].digest for row in self.arrays[IMAGE_NUMBERS] for number in row)
        of_images = hashlib.sha256(f"{self.images.processor} {contents}".encode()).hexdigest()
        return f"{super().digest()} {of_images}"

    def input_hashes(self) -> Array:
        """Return a hash of each row's images, so that all questions about one stay together, or else of its prompt."""
        numbers = self.arrays[IMAGE_NUMBERS]
        return np.where([len(row) > 0 for row in numbers], hash_rows(numbers), super().input_hashes())

    def arrange(self, passes: float) -> None:
        super().arrange(passes)
        counts = np.array([sum(map(self.images.tile_count, row)) for row in self.arrays[IMAGE_NUMBERS]])
        self.tile_counts = {
            bucket: int(counts[self.lengths <= bucket].max(initial=1)) for bucket in self.length_buckets
        }

    @property
    def can_pack(self) -> bool:
        """Packed batches mix all lengths, so each row would be padded to the most tiles of any."""
        return super().can_pack and self.tower is not None

    def coded_rows(self) -> Iterator[Array]:
        return map(self.images.coded, self.arrays[TOKENS], self.arrays[IMAGE_NUMBERS])

    def sample(self, rows: Array) -> dict[str, Array]:
        """Return the batch without its images."""
        return {name: array for name, array in super().batch(rows).items() if name != IMAGE_NUMBERS}

    def batch(self, rows: Array) -> dict[str, Array]:
        return self._collated(rows, self.images.tiles)

    def stream(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Yield each batch. Other threads decode the next one's images while the caller works on this one."""
        with decoders() as pool:
            started = (
                (rows, {number: pool.submit(self.images.tiles, number) for number in self._to_decode(rows)})
                for rows in batches
            )
            for rows, tiles in started_ahead(started):
                yield self._collated(rows, lambda number, tiles=tiles: tiles.pop(number).result())  # type: ignore[misc]

    def _to_decode(self, rows: Array) -> list[int]:
        numbers = dict.fromkeys(int(number) for row in self.arrays[IMAGE_NUMBERS][rows] for number in row)
        return [number for number in numbers if not (self.tower and self.tower.has_features(number))]

    def _collated(self, rows: Array, tiles_of: Callable[[int], Array]) -> dict[str, Array]:
        images, batch = self.images, self.sample(rows)
        numbers = [row.tolist() for row in self.arrays[IMAGE_NUMBERS][rows]]
        ids = np.where(batch["attention_mask"], batch["input_ids"], 0)
        coded = np.stack(list(map(images.coded, ids, numbers)))
        batch[IMAGE_OFFSETS] = images.offsets(coded)
        if images.processor.has_axis_positions:
            batch[AXIS_POSITIONS] = np.stack(list(map(images.axis_positions, coded)))
        if self.tower:
            features = self.tower.features(images.numbers_in(coded), tiles_of)
            return batch | {IMAGE_FEATURES: images.features(coded, features, self.tower.width)}
        tiles = {number: tiles_of(number) for number in images.numbers_in(coded)}
        by_row = [images.tower_inputs(own, tiles, self.tile_counts[coded.shape[1]]) for own in numbers]
        return batch | {name: np.stack([inputs[name] for inputs in by_row]) for name in by_row[0]}
