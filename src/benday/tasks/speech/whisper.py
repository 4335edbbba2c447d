"""Speech recognition by Whisper, whose decoder is told the language and the task before it writes the text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import InputError, ModelError, NonFiniteError, suggest
from benday.base.options import option
from benday.base.progress import activity
from benday.data.collation.audio import LANGUAGES, UNKNOWN, AudioDataset, TranscriptDataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import TARGETS
from benday.data.processors.tokenizer import Tokenizer
from benday.data.tables.table import ColumnSpec
from benday.formats.pretrained import GENERATION_CONFIG
from benday.formats.settings_files import json_bytes
from benday.generation.logits_processors import LogitsProcessors
from benday.generation.speech import SpeechRunner
from benday.ir.types import Array
from benday.models.model import Model
from benday.models.pretrained.registry import architecture_of, trusting
from benday.models.pretrained.tokenizer_reading import tokenizer_in
from benday.models.pretrained.writing import require_pretrained, with_files
from benday.runtime.machine import Machine
from benday.tasks.config.restoring import restored
from benday.tasks.config.writing import GENERATION_KEYS
from benday.tasks.heads.head import ModelWithHead
from benday.tasks.heads.pretrained import PretrainedHead
from benday.tasks.reading.audio import Clips
from benday.tasks.reading.reader import Reader
from benday.tasks.speech.languages import NAMES, language_code
from benday.tasks.speech.recognizer import Piece, Recognizer, Transcriber
from benday.training.losses.built_in import CrossEntropy, Loss

LANGUAGE_COLUMNS = ColumnSpec(("language", "locale", "lang"))
#: The English-only models have fewer tokens than this.
MULTILINGUAL_VOCABULARY = 51865
CLIPS_AT_ONCE, CLIPS_TO_DETECT_FROM = 4, 12


@dataclass
class _Transcript:
    """A piece's tokens so far, of which the first are its `prompt`."""

    prompt: list[int]
    tokens: list[int]


class WhisperRecognizer(Recognizer):
    """It decodes greedily and without timestamps, as transformers does by default."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        source = self.source
        config = {**architecture_of(source.config).defaults, **source.config}
        keys = (*GENERATION_KEYS, "eos_token_id", "decoder_start_token_id", "forced_decoder_ids")
        self._settings = source.settings_in(GENERATION_CONFIG) or {key: config[key] for key in keys if key in config}
        self._tokenizer, self._positions = Tokenizer(tokenizer_in(source.files, config)), config["max_target_positions"]
        self._start, self._end = self._token("startoftranscript"), self._token("endoftext")
        self._codes: dict[int, str] = {}  # by the language's token. An English-only model has none
        if self._settings.get("is_multilingual", config["vocab_size"] >= MULTILINGUAL_VOCABULARY):
            self._codes = {token: code for code in NAMES if (token := self._tokenizer.id_of(f"<|{code}|>")) is not None}
        with trusting(GENERATION_CONFIG):
            forced = dict(self._settings.pop("forced_decoder_ids", None) or ())
        self._language = forced[1] if forced.get(1) in self._codes else UNKNOWN
        if named := self._settings.get("language"):
            self._language = self._language_token(str(named), f"The model's {GENERATION_CONFIG}")
        translates = forced.get(2) is not None and forced[2] == self._tokenizer.id_of("<|translate|>")
        self._task = self._settings.get("task") or ("translate" if translates else "transcribe")

    def _token(self, name: str) -> int:
        if (token := self._tokenizer.id_of(f"<|{name}|>")) is None:
            raise ModelError(f"The tokenizer has no <|{name}|>, which Whisper needs. Give the model's own files.")
        return int(token)

    def _language_token(self, given: str, subject: str) -> int:
        code, known = language_code(given), list(self._codes.values()) or ["en"]
        if code not in known:
            choices = [*known, *(NAMES[code] for code in known)]
            raise InputError(
                f"{subject} has the language {given!r:.40}, which the model lacks. {suggest(given, choices)}"
            )
        return self._token(code) if self._codes else UNKNOWN

    def _prompt(self, language: int) -> list[int]:
        """Return the tokens between the first one and the text."""
        return [*([language, self._token(self._task)] if self._codes else []), self._token("notimestamps")]

    @cached_property
    def _processors(self) -> LogitsProcessors:
        return LogitsProcessors(self._settings)

    # Training

    def languages(self, reader: Reader, clips: Clips) -> tuple[Array, list[int]]:
        """The option wins over a column, and that over what the model's settings say."""
        table = clips.table
        if table is not None and not reader.language and (places := LANGUAGE_COLUMNS.places(table.header)[:1]):
            cells = enumerate(table.column(places[0]))
            return np.array([self._language_token(cell, f"The {table.place_of(row)}") for row, cell in cells]), places
        language = self._language_token(reader.language, option("language")) if reader.language else self._language
        return np.full(len(clips.paths), language), []

    def _detected_language(self, reader: Reader, dataset: AudioDataset) -> int:
        """Return the language that the model finds likeliest for a few clips together."""
        rows = np.unique(np.linspace(0, len(dataset) - 1, CLIPS_TO_DETECT_FROM).astype(int)).tolist()
        runner, tokens = self._runner(reader.model, Machine(reader.task.data.device)), list(self._codes)
        runner.reserve([[self._start]], self._positions)
        with activity("Detecting the language"):
            totals = sum(runner.listen(0, dataset.decoded(row), self._start)[tokens] for row in rows)
        language = tokens[int(np.argmax(totals))]
        reader.notes.append(
            f"Going by {len(rows)} clips, the language is {NAMES[self._codes[language]].title()}. Give "
            f"{option('language')} to choose another, or a column `language` if there are several."
        )
        return language

    def with_targets(self, reader: Reader, dataset: AudioDataset, clips: Clips, place: int) -> TranscriptDataset:
        assert clips.table is not None
        table, languages = clips.table, dataset.arrays[LANGUAGES]
        if self._codes and languages[0] == UNKNOWN:
            languages[:] = self._detected_language(reader, dataset)

        def target(row: int, text: str) -> Array:
            # In pretraining, each transcript began with a space.
            spoken = self._tokenizer.ids_after("", self._tokenizer.escaped(f" {text.strip()}"))
            ids = [*self._prompt(int(languages[row])), *spoken, self._end]
            if len(ids) > self._positions:
                raise table.fault(
                    row, place, f"has {len(ids):,} tokens, and the model {self._positions}. Split the clip"
                )
            return np.array(ids)

        targets = RaggedRows.of(map(target, range(len(table)), table.texts(place)))
        if not reader.is_fitted:
            self._fit(languages, targets)
        arrays = dataset.arrays | {TARGETS: cast(Array, targets)}
        return TranscriptDataset(dataset.name, arrays, self.audio, start=self._start)

    def _fit(self, languages: Array, targets: RaggedRows) -> None:
        """Have the settings name the training data's language if it has only one, and allow all of its symbols."""
        self._language = UNKNOWN if np.ptp(languages) else int(languages[0])
        if self._codes:
            self._settings |= {"task": self._task, "language": self._codes.get(self._language)}
        spoken = set(targets.distinct_ids) - set(self._tokenizer.special_ids)
        if suppressed := self._settings.get("suppress_tokens"):
            self._settings["suppress_tokens"] = [token for token in suppressed if token not in spoken]
        self._settings.pop("_from_model_config", None)

    def with_head(self, head: PretrainedHead) -> ModelWithHead:
        head.model = with_files(head.model, {GENERATION_CONFIG: json_bytes(self._settings)})
        return head.for_language("speech-seq2seq")

    def loss(self) -> Loss:
        return CrossEntropy("logits")

    # Transcribing

    @staticmethod
    def _runner(model: Model, machine: Machine) -> SpeechRunner:
        model = model if model.pretrained else restored(model)
        if model.head_kind != "speech-seq2seq":
            model = PretrainedHead(model, {}, 0).for_language("speech-seq2seq").model
        return SpeechRunner(require_pretrained(model)[0], machine)

    def transcriber(self, model: Model, machine: Machine) -> Transcriber:
        runner = self._runner(model, machine)

        def transcribed(pieces: Iterable[Piece], notes: list[str], _: Runner | None) -> Iterator[tuple[int, str]]:
            pieces, detected, cut = iter(pieces), dict[int, int](), 0
            first = list(islice(pieces, CLIPS_AT_ONCE))
            rows = runner.reserve([[self._start]] * len(first), self._positions) if first else 0
            pieces = (piece for some in (first, pieces) for piece in some)
            while some := list(islice(pieces, rows)):
                for piece, tokens in zip(some, self._decoded(runner, some, detected), strict=True):
                    cut += tokens[-1] != self._end
                    yield piece.row, self._tokenizer.text_of([token for token in tokens if token < self._end])
            notes += self._processors.notes(samples=False)
            if cut:
                notes.append(f"{cut:,} transcripts had not ended at the model's last position, and are cut there.")

        return transcribed

    def _decoded(self, runner: SpeechRunner, pieces: Sequence[Piece], detected: dict[int, int]) -> list[list[int]]:
        """Return each piece's tokens. `detected` has the language of each recording, as heard in its first piece."""
        transcripts, languages = [], list(self._codes)
        for row, piece in enumerate(pieces):
            logits, language = runner.listen(row, self.audio.features(piece.samples), self._start), piece.language
            if languages and language == UNKNOWN:
                language = detected.setdefault(piece.row, languages[int(logits[languages].argmax())])
            prompt = [self._start, *self._prompt(language)]
            transcripts.append(_Transcript(prompt, prompt[:2]))
        unfinished = dict(enumerate(transcripts))
        while unfinished:
            for row, logits in runner.decode({row: own.tokens[-1] for row, own in unfinished.items()}).items():
                tokens = unfinished[row].tokens
                tokens.append(self._next_token(unfinished[row], logits))
                if tokens[-1] == self._end or len(tokens) >= self._positions:
                    del unfinished[row]
        return [transcript.tokens for transcript in transcripts]

    def _next_token(self, transcript: _Transcript, logits: Array) -> int:
        prompt, tokens = transcript.prompt, transcript.tokens
        if len(tokens) < len(prompt):
            return prompt[len(tokens)]
        if not np.isfinite(logits.max()):
            raise NonFiniteError("The model's logits are not finite, so there is no transcript. Check its weights.")
        written, most = len(tokens) - len(prompt), self._positions - len(prompt)
        return int(self._processors.applied(logits, tokens, written, most).argmax())
