"""Images that each have a text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from benday.data.collation.images import ImageDataset
from benday.data.collation.texts import TextDataset
from benday.ir.types import Array

#: For each row, the number of its text and that of its image. Equal texts have one number, as do equal images.
PAIR_NUMBERS = "\0pair numbers"


@dataclass(kw_only=True)
class CaptionDataset(ImageDataset):
    """A batch has a text and an image for each row, and their numbers as its labels."""

    texts: TextDataset  # the distinct ones

    def digest(self) -> str:
        return f"{super().digest()} {self.texts.digest()}"

    def arrange(self, passes: float) -> None:
        """Pad all texts to the longest. Rows of like lengths would be too much alike for negatives."""
        self.texts = replace(self.texts, length_buckets=[self.texts.fixed_width or int(self.texts.lengths.max())])

    def row_hashes(self) -> Array:
        return np.asarray(self.input_hashes() ^ self.texts.input_hashes()[self.arrays[PAIR_NUMBERS][:, 0]])

    def collated(self, rows: Array, decoded: Sequence[Array]) -> dict[str, Array]:
        batch = super().collated(rows, decoded)
        numbers = batch.pop(PAIR_NUMBERS)
        return batch | self.texts.batch(numbers[:, 0]) | {"labels": numbers}
