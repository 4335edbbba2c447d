"""Sound files as a dataset, batched by length into a few shapes."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import cast

import numpy as np

from benday.data.collation.batch_rows import BatchRows
from benday.data.collation.files import PATHS, FileDataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import DECODER_IDS, REFERENCES, TARGETS
from benday.data.collation.texts import IGNORED, choose_length_buckets
from benday.data.processors.audio import AudioSettings, Waveform
from benday.data.processors.audio_files import read_audio
from benday.ir.types import INT64, Array

#: For each row: its number of samples, and the token of its language or else `UNKNOWN`.
SAMPLES, LANGUAGES = "\0samples", "\0languages"
UNKNOWN = -1
#: In a batch for CTC: how many frames of each row's logits are not padding.
FRAMES = "frames"


@dataclass
class AudioDataset(FileDataset):
    """Clips, with any classes as `labels`."""

    settings: AudioSettings
    length_buckets: list[int] = field(default_factory=list)

    @property
    def lengths(self) -> Array:
        """What decides the shape of each row's batch. For a waveform, that is its samples in whole strides."""
        stride = self.settings.stride if isinstance(self.settings, Waveform) else self.settings.most_samples
        return -(-self.arrays[SAMPLES] // stride)

    def digest(self) -> str:
        return f"{super().digest()} {astuple(self.settings)}"

    def arrange(self, passes: float) -> None:
        self.length_buckets = choose_length_buckets(self.lengths, passes)

    def bucket_for(self, lengths: Array) -> Array:
        return np.asarray(np.take(self.length_buckets, np.searchsorted(self.length_buckets, lengths)))

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> BatchRows:
        """Return the row numbers of each batch. Unless the batches are shuffled, the longest come first."""
        return super().batches(size, shuffle, whole).by_bucket(self.bucket_for(self.lengths), size, shuffle)

    def decoded(self, row: int) -> Array:
        return self.settings.features(read_audio(self.arrays[PATHS][row], self.settings.rate))

    def collated(self, rows: Array, decoded: Sequence[Array]) -> dict[str, Array]:
        stride = self.settings.stride if isinstance(self.settings, Waveform) else 0
        inputs = self.settings.inputs(decoded, stride * int(self.bucket_for(self.lengths[rows].max())))
        return inputs | ({"labels": self.arrays["labels"][rows]} if "labels" in self.arrays else {})


@dataclass
class TranscriptDataset(AudioDataset):
    """Clips with the tokens to write for each, as `TARGETS`. A decoder reads those after `start`, and CTC has none."""

    start: int | None = None
    target_widths: dict[int, int] = field(default_factory=dict)  # by bucket

    @property
    def _targets(self) -> RaggedRows:
        return cast(RaggedRows, self.arrays[TARGETS])

    @property
    def references(self) -> list[str]:
        return cast(RaggedRows, self.arrays[REFERENCES]).texts()

    @property
    def lengths(self) -> Array:
        return super().lengths if isinstance(self.settings, Waveform) else self._targets.lengths

    def row_hashes(self) -> Array:
        return self.input_hashes()

    def arrange(self, passes: float) -> None:
        super().arrange(passes)
        lengths, target_lengths = self.lengths, self._targets.lengths
        self.target_widths = {bucket: int(target_lengths[lengths <= bucket].max()) for bucket in self.length_buckets}

    def collated(self, rows: Array, decoded: Sequence[Array]) -> dict[str, Array]:
        width = self.target_widths[int(self.bucket_for(self.lengths[rows].max()))]
        padded = [np.pad(target, (0, width - len(target)), constant_values=IGNORED) for target in self._targets[rows]]
        batch = super().collated(rows, decoded) | {"labels": (labels := np.array(padded, INT64))}
        if isinstance(self.settings, Waveform):
            return batch | {FRAMES: self.settings.frames_in(self.arrays[SAMPLES][rows])}
        return batch | {DECODER_IDS: np.pad(labels[:, :-1].clip(0), [(0, 0), (1, 0)], constant_values=self.start or 0)}
