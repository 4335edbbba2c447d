"""What the task `transcribe` needs of a model of speech."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.audio import LANGUAGES, UNKNOWN, AudioDataset, TranscriptDataset
from benday.data.collation.files import PATHS
from benday.data.processors.audio_files import is_silent, read_audio, split_at_pauses
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.config.audio import audio_settings, audio_source
from benday.tasks.heads.head import ModelWithHead
from benday.tasks.heads.pretrained import PretrainedHead
from benday.tasks.reading.audio import Clips
from benday.tasks.reading.reader import Reader
from benday.training.losses.built_in import Loss


class Piece(NamedTuple):
    """As much of a recording as the model takes at a time."""

    row: int
    samples: Array
    language: int


#: It yields the text of each piece, with its row. It is given notes to add to, and a runner of the model's logits.
Transcriber = Callable[[Iterable[Piece], list[str], Runner | None], Iterator[tuple[int, str]]]


class Recognizer(ABC):
    """A model's way from transcripts to targets, and from sound to text. The first data that it reads fits it."""

    def __init__(self, model: Model) -> None:
        self.source, self.audio = audio_source(model), audio_settings(model)

    def languages(self, reader: Reader, clips: Clips) -> tuple[Array, list[int]]:
        """Return the token of each clip's language or `UNKNOWN`, and the places of any columns that have told."""
        if reader.language:
            raise InputError(f"This model is not told the language. Leave out {option('language')}.")
        return np.full(len(clips.paths), UNKNOWN), []

    @abstractmethod
    def with_targets(self, reader: Reader, dataset: AudioDataset, clips: Clips, place: int) -> TranscriptDataset:
        """Return the dataset with the tokens of the transcripts, which are in that column of the clips' table."""

    @abstractmethod
    def with_head(self, head: PretrainedHead) -> ModelWithHead:
        """Return the model to train, with files that say how it then transcribes."""

    @abstractmethod
    def loss(self) -> Loss: ...

    @abstractmethod
    def transcriber(self, model: Model, machine: Machine) -> Transcriber: ...

    def pieces(self, dataset: AudioDataset, rows: Iterable[int]) -> Iterator[Piece]:
        """Yield those recordings in pieces. Silent ones are left out, since a model would make up words for them."""
        audio = self.audio
        for row in rows:
            whole = read_audio(dataset.arrays[PATHS][row], audio.rate)
            for samples in split_at_pauses(whole, audio.most_samples, audio.rate):
                if len(samples) >= audio.fewest_samples and not is_silent(samples):
                    yield Piece(row, samples, int(dataset.arrays[LANGUAGES][row]))


def joined_by_row(texts: Iterable[tuple[int, str]], rows: Iterable[int]) -> dict[int, str]:
    """Return each row's transcript, from those of its pieces."""
    parts: dict[int, list[str]] = {row: [] for row in rows}
    for row, text in texts:
        parts[row].append(text)
    return {row: "".join(own).strip() for row, own in parts.items()}
