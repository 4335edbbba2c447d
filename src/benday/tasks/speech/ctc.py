"""Speech recognition by CTC: the model gives each frame a character or a blank."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import ModelError, NonFiniteError
from benday.data.collation.audio import FRAMES, SAMPLES, AudioDataset, TranscriptDataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import TARGETS
from benday.data.processors.audio import Waveform
from benday.formats.pretrained import TOKENIZER_CONFIG
from benday.formats.settings_files import json_bytes
from benday.generation.model_runner import rounded
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.models.pretrained.registry import trusting
from benday.models.pretrained.tokenizer_reading import tokenizer_settings_in
from benday.models.pretrained.writing import require_pretrained
from benday.runtime.machine import Machine
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.heads.head import ModelWithHead
from benday.tasks.heads.pretrained import PretrainedHead
from benday.tasks.reading.audio import Clips
from benday.tasks.reading.reader import Reader
from benday.tasks.speech.recognizer import Piece, Recognizer, Transcriber
from benday.training.losses.built_in import Loss
from benday.training.losses.ctc import Ctc

VOCABULARY, TOKENIZER_CLASS = "vocab.json", "Wav2Vec2CTCTokenizer"
#: By their keys in a tokenizer's config. A new vocabulary starts with them, and the first is the blank.
SPECIAL_TOKENS = {
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "word_delimiter_token": "|",
}
UNKNOWN_CHARACTER = "\ufffd"


class CtcRecognizer(Recognizer):
    """Its vocabulary is the model's own, with any characters that the training data has beyond that."""

    audio: Waveform

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        source, settings = self.source, tokenizer_settings_in(self.source.files)
        if settings.get("tokenizer_class", TOKENIZER_CLASS) != TOKENIZER_CLASS:
            raise ModelError(f"The model's tokenizer is no {TOKENIZER_CLASS}, which spells characters. Choose another.")
        if source.kind == "ctc" and VOCABULARY not in source.files:
            raise ModelError(f"The model has no {VOCABULARY}, to say what its outputs spell. Put its own beside it.")
        with trusting(VOCABULARY):
            named = ((key, settings.get(key, usual)) for key, usual in SPECIAL_TOKENS.items())
            special = {key: token["content"] if isinstance(token, dict) else token for key, token in named}
            self._is_new, self._lowers = source.kind != "ctc", bool(settings.get("do_lower_case"))
            own = {} if self._is_new else source.settings_in("added_tokens.json") | source.settings_in(VOCABULARY)
            special = SPECIAL_TOKENS if self._is_new else special
            self._ids: dict[str, int] = own or {token: number for number, token in enumerate(special.values())}
            self._size = len(self._ids) if self._is_new else len(model.arrays["lm_head.bias"])
            self.blank, self._delimiter = self._ids[special["pad_token"]], special["word_delimiter_token"]
            self._unknown, self._special = self._ids[special["unk_token"]], set(special.values())
        letters = "".join(token for token in self._ids if len(token) == 1)
        self._has_upper, self._has_lower = letters != letters.lower(), letters != letters.upper()

    def _spelled(self, text: str) -> str:
        """Return a transcript in the vocabulary's case, without the punctuation that it lacks."""
        text = unicodedata.normalize("NFC", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        if not (self._has_upper and self._has_lower):
            text = text.upper() if self._has_upper else text.lower()

        def kept(character: str) -> str:
            kind = unicodedata.category(character)
            if character in self._ids or kind[0] != "P" or (character == "'" and self._is_new):
                return character
            return " " if kind == "Pd" else ""

        return str(self._delimiter.join("".join(map(kept, text)).split()))

    def _add_characters(self, texts: Iterable[str], notes: list[str]) -> None:
        counts = Counter(character for text in texts for character in self._spelled(text))
        if added := sorted(counts.keys() - self._ids.keys()):
            first = max(self._size, max(self._ids.values()) + 1)
            self._ids |= {character: first + number for number, character in enumerate(added)}
            self._size = first + len(added)
            notes.append(
                f"The model gets an output for each of these {len(added):,} characters: {''.join(added)!r:.200}."
            )

    def with_targets(self, reader: Reader, dataset: AudioDataset, clips: Clips, place: int) -> TranscriptDataset:
        assert clips.table is not None
        table, texts = clips.table, clips.table.texts(place)
        if not reader.is_fitted:
            self._add_characters(texts, reader.notes)
            if any(self._spelled(text) != self._delimiter.join(text.split()) for text in texts):
                reader.notes.append("Transcripts lose the letter case and the punctuation that the vocabulary lacks.")

        def target(row: int, text: str, frames: int) -> Array:
            ids = np.array([self._ids.get(character, self._unknown) for character in self._spelled(text)])
            if not len(ids):
                raise table.fault(row, place, "has only punctuation. Fill it in or remove the row")
            if (needed := len(ids) + np.count_nonzero(ids[1:] == ids[:-1])) > frames:
                problem = (
                    f"needs {needed:,} frames of sound, and its clip has {frames:,}. Check that they belong together"
                )
                raise table.fault(row, place, problem)
            return ids

        frames = self.audio.frames_in(dataset.arrays[SAMPLES]).tolist()
        targets = cast(Array, RaggedRows.of(map(target, range(len(table)), texts, frames)))
        return TranscriptDataset(dataset.name, dataset.arrays | {TARGETS: targets}, self.audio)

    def with_head(self, head: PretrainedHead) -> ModelWithHead:
        model, source = require_pretrained(head.model)
        added = 0 if self._is_new else self._size - len(model.arrays["lm_head.bias"])
        source = replace(source, config={**source.config, "vocab_size": self._size, "pad_token_id": self.blank})
        if self._is_new:
            settings = json_bytes(SPECIAL_TOKENS | {"tokenizer_class": TOKENIZER_CLASS})
            source = source.with_files({TOKENIZER_CONFIG: settings, VOCABULARY: json_bytes(self._ids)})
        elif added:  # a new character starts as unlikely as the unknown one
            source = source.with_files(tokenizer_files(model, None) | {VOCABULARY: json_bytes(self._ids)})
            rows = [*range(self._size - added), *[self._unknown] * added]
            names = ("lm_head.weight", "lm_head.bias")
            model = model.with_arrays(model.arrays | {name: model.arrays[name][rows].astype(FLOAT32) for name in names})
            source = replace(source, changed=(*source.changed, *names))
        head.model = model.with_pretrained(source)
        return head.for_language("ctc")

    def loss(self) -> Loss:
        return Ctc("logits", self.blank, FRAMES)

    def text_of(self, ids: Sequence[int] | Array) -> str:
        spellings = {number: "" if token in self._special else token for token, number in self._ids.items()}
        spellings |= {self._ids.get(self._delimiter, -1): " ", self._unknown: UNKNOWN_CHARACTER}
        text = " ".join("".join(spellings.get(int(token), "") for token in ids).split())
        return text.lower() if self._lowers else text

    def best_path(self, logits: Array) -> str:
        """Return the text of each frame's likeliest output. Repeats count once, and blanks spell nothing."""
        if not np.isfinite(logits).all():
            raise NonFiniteError("The model's logits are not finite, so there is no transcript. Check its weights.")
        best = logits.argmax(1)
        return self.text_of(best[np.diff(best, prepend=-1) != 0])

    def transcriber(self, model: Model, machine: Machine) -> Transcriber:
        return self._transcribed

    def _transcribed(
        self, pieces: Iterable[Piece], notes: list[str], runner: Runner | None
    ) -> Iterator[tuple[int, str]]:
        assert runner is not None
        audio = self.audio
        for row, samples, _ in pieces:
            padded = rounded(len(samples), 2 * audio.rate, audio.most_samples)
            (logits,) = runner.run(audio.inputs([audio.features(samples)], padded))["logits"]
            yield row, " " + self.best_path(logits[: int(audio.frames_in(np.array(len(samples))))])
