"""From samples to a model's inputs, as transformers' feature extractors make them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benday.ir.types import FLOAT32, INT64, Array

#: Slaney's mel scale is linear up to 1,000 Hz, which is 15 mels, and then gains 27 mels for each factor of 6.4.
KNEE_HERTZ, KNEE_MELS, MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)
HIGHEST_HERTZ = 8000
#: The features span so many powers of ten below a clip's loudest.
DYNAMIC_RANGE = 8


@dataclass(frozen=True)
class AudioSettings(ABC):
    """How a model takes sound."""

    rate: int  # samples in a second
    most_samples: int  # that it takes at a time

    @property
    def most_seconds(self) -> float:
        return self.most_samples / self.rate

    @property
    def fewest_samples(self) -> int:
        return 1

    @abstractmethod
    def features(self, samples: Array) -> Array:
        """Return what the model reads of one clip."""

    @abstractmethod
    def inputs(self, clips: Sequence[Array], samples: int) -> dict[str, Array]:
        """Return the batch of those `features`. If the model takes any length, they are padded to so many samples."""


@dataclass(frozen=True)
class LogMel(AudioSettings):
    """Whisper's log-mel spectrogram of a clip that is padded with silence."""

    mel_bins: int
    window: int
    hop: int

    @cached_property
    def _filters(self) -> Array:
        """[mel_bins, frequencies]: triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, KNEE_MELS + np.log(HIGHEST_HERTZ / KNEE_HERTZ) * MELS_PER_LOG, self.mel_bins + 2)
        corners = KNEE_HERTZ * np.where(mels < KNEE_MELS, mels / KNEE_MELS, np.exp((mels - KNEE_MELS) / MELS_PER_LOG))
        frequencies = np.linspace(0, self.rate // 2, self.window // 2 + 1)
        triangles = [np.interp(frequencies, three, [0, 1, 0]) for three in sliding_window_view(corners, 3)]
        return np.asarray(triangles * (2 / (corners[2:] - corners[:-2]))[:, None])

    def features(self, samples: Array) -> Array:
        padded = np.pad(np.pad(samples, (0, self.most_samples - len(samples))), self.window // 2, "reflect")
        frames = sliding_window_view(padded, self.window)[:: self.hop][:-1]
        heard = frames[: (len(samples) + self.window) // self.hop + 1]  # the others are silent
        power = np.abs(np.fft.rfft(heard * np.hanning(self.window + 1)[:-1])) ** 2
        # A matrix product would wake NumPy's threads, which would then compete with the step's.
        mel = np.pad(np.einsum("mf,tf->mt", self._filters, power), [(0, 0), (0, len(frames) - len(heard))])
        logarithms = np.log10(np.maximum(mel, 1e-10))
        return np.asarray(np.maximum(logarithms, logarithms.max() - DYNAMIC_RANGE) / 4 + 1, FLOAT32)

    def inputs(self, clips: Sequence[Array], samples: int) -> dict[str, Array]:
        return {"input_features": np.stack(clips)}


@dataclass(frozen=True)
class Waveform(AudioSettings):
    """The samples themselves, for a model whose convolutions make frames of them."""

    normalizes: bool  # each clip gets a mean of zero and a variance of one
    stride: int  # the samples from one frame to the next
    frame_width: int  # those that one frame reads

    @property
    def fewest_samples(self) -> int:
        return self.frame_width

    def frames_in(self, samples: Array) -> Array:
        return np.asarray((samples - self.frame_width) // self.stride + 1)

    def features(self, samples: Array) -> Array:
        if not self.normalizes:
            return samples
        return np.asarray((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7))

    def inputs(self, clips: Sequence[Array], samples: int) -> dict[str, Array]:
        values = np.stack([np.pad(clip, (0, samples - len(clip))) for clip in clips])
        mask = np.arange(samples) < np.array(list(map(len, clips)))[:, None]
        return {"input_values": values.astype(FLOAT32, copy=False), "attention_mask": mask.astype(INT64)}
