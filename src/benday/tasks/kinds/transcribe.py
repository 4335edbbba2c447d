"""Speech recognition: a text for each clip of sound."""

from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from benday.api.trainer import parts_of
from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.audio import FRAMES, LANGUAGES, SAMPLES, AudioDataset, TranscriptDataset
from benday.data.collation.dataset import Dataset
from benday.data.collation.files import PATHS
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import REFERENCES
from benday.data.finding.source import DataSource
from benday.data.tables.table import ColumnSpec
from benday.data.tables.text_columns import require_plain_text
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.config.restoring import restored
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.heads.pretrained import PretrainedHead
from benday.tasks.metrics.standard import Metrics
from benday.tasks.metrics.text import error_rates, transcript_errors
from benday.tasks.reading import audio
from benday.tasks.reading.missing_columns import showing_command
from benday.tasks.reading.reader import Reader
from benday.tasks.speech.ctc import CtcRecognizer
from benday.tasks.speech.recognizer import Piece, Recognizer, joined_by_row
from benday.tasks.speech.whisper import WhisperRecognizer
from benday.tasks.task import Columns, Defaults, Inference, Predictor, Task
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import Loss


class SpeechData(TaskData):
    """Reads a table of sound files and transcripts or, to transcribe, the files themselves."""

    reads_own_files = True
    most_text_columns = 1
    most_validation_rows = 256
    recognizer: Recognizer

    def _transcripts(self, reader: Reader) -> ColumnSpec:
        if len(named := [*reader.texts_named, *reader.labels_named]) > 1:
            raise InputError(f"The task transcribe reads one column of text. Name it with {option('text')} alone.")
        return ColumnSpec(tuple(named) or (*self.task_config.label_columns, *audio.TRANSCRIPTS), option("text"))

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        if reader.tokenizer:
            raise InputError(f"A model of speech uses its own tokenizer. Leave out {option('tokenizer')}.")
        if not hasattr(self, "recognizer"):
            is_whisper = "input_features" in reader.model.inputs
            self.recognizer = (WhisperRecognizer if is_whisper else CtcRecognizer)(reader.model)
        source, transcripts = audio.with_metadata(source), self._transcripts(reader)
        if not with_labels:
            return self._recordings(reader, source, transcripts)
        if audio.is_sound(source):
            raise InputError(
                f"{source.name} has no transcripts. Give a table with the columns audio and text, or put a "
                "metadata.csv with file_name and text into the folder."
            )
        with showing_command({"text": transcripts}):
            table = reader.table(source, [transcripts], with_labels)
            require_plain_text(table, place := table.find(transcripts))
        clips, references = audio.listed_clips(source, table, [transcripts]), table.column(place)
        languages, language_places = self.recognizer.languages(reader, clips)
        reader.note_unread(table, [clips.place, place, *language_places])
        self.task_config.label_columns = [table.header[place]]
        dataset = audio.checked_dataset(clips, self.recognizer.audio, with_labels)
        dataset.arrays |= {LANGUAGES: languages, REFERENCES: cast(Array, RaggedRows.of_texts(references))}
        return self.recognizer.with_targets(reader, dataset, clips, place)

    def _recordings(self, reader: Reader, source: DataSource, transcripts: ColumnSpec) -> Dataset:
        """Read the files to transcribe. They may be of any length, so none is decoded yet."""
        if audio.is_sound(source):
            clips = audio.named_clips(reader, source)
        else:
            table = reader.table(source, [], with_labels=False)  # a list of paths gets one column, called text
            clips = audio.listed_clips(source, table, [transcripts] if len(table.header) > 1 else [])
        languages, _ = self.recognizer.languages(reader, clips)
        arrays = {PATHS: np.fromiter(clips.paths, object), SAMPLES: np.ones_like(languages), LANGUAGES: languages}
        return AudioDataset(clips.name, arrays, self.recognizer.audio)

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(f"The task transcribe reads sound files, and {dataset.name} has arrays.")


class ErrorRates(TaskMetrics):
    """The word and character error rates. CTC's transcripts come with the logits, and Whisper generates its own."""

    scores_tokens = False
    data: SpeechData

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        ctc = cast(CtcRecognizer, self.data.recognizer)
        rows = zip(scores, batch[FRAMES], batch["labels"], strict=True)
        pairs = ((ctc.best_path(logits[:frames]), ctc.text_of(labels[labels >= 0])) for logits, frames, labels in rows)
        return np.array([transcript_errors(*pair) for pair in pairs])

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        return error_rates(observed) if isinstance(self.data.recognizer, CtcRecognizer) else {}

    def scores_answers(self, evaluator: Evaluator) -> bool:
        """Generating takes the whole model, so the weights must not be sharded."""
        is_sharded = evaluator.settings.shard_weights and evaluator.ranks.size > 1
        return isinstance(self.data.recognizer, WhisperRecognizer) and not is_sharded

    def of_answers(self, evaluator: Evaluator, dataset: Dataset) -> Metrics:
        assert isinstance(dataset, TranscriptDataset)
        (step, state, _), recognizer = parts_of(evaluator.trainer), self.data.recognizer
        rows, references = evaluator.ranks.shard(np.arange(len(dataset))).tolist(), dataset.references
        with evaluator.ranks.together():
            step.engine.release_arena()
            transcribe = recognizer.transcriber(state.live_model(), step.machine)
            texts = joined_by_row(transcribe(recognizer.pieces(dataset, rows), [], None), rows)
        own = [transcript_errors(texts[row], references[row]) for row in rows]
        return error_rates(np.array([errors for of_rank in evaluator.ranks.all_gather(own) for errors in of_rank]))

    def to_minimize(self, metrics: Metrics) -> float:
        return float(metrics["wer" if "wer" in metrics else "loss"])

    def warnings(self, metrics: Metrics) -> list[str]:
        if "wer" not in metrics:
            return ["Sharded weights cannot generate, so only the loss was scored. `benday evaluate` scores the text."]
        return ["The model does no better than one that writes nothing."] if metrics["wer"] >= 1 else []


class Transcribe(Task):
    """The task `transcribe`: speech recognition with Whisper, or with wav2vec2 by CTC."""

    name = "transcribe"
    takes_own_metrics = False
    is_of_language = True
    data_class = SpeechData
    metrics_class = ErrorRates
    data: SpeechData

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        if not isinstance(training, TranscriptDataset):
            self.data.labels_in_arrays(training, head.model)
        model = head.model if head.model.pretrained else restored(head.model)
        return self.data.recognizer.with_head(PretrainedHead(model, head.sample, head.seed))

    def loss(self, kind: str, training: Dataset) -> Loss:
        return self.data.recognizer.loss()

    def defaults(self, training: Dataset) -> Defaults:
        if isinstance(self.data.recognizer, CtcRecognizer):
            return Defaults(8, 1e-4, 300, 15)
        return Defaults(4, 3e-5, 80, 3)

    def predictor(self, model: Model, machine: Machine) -> Predictor | None:
        if not hasattr(self.data, "recognizer"):  # it is run on arrays, for its raw outputs
            return None
        recognizer = self.data.recognizer
        transcribe = recognizer.transcriber(model, machine)

        def predicted(inference: Inference) -> Columns:
            dataset, rows = cast(AudioDataset, inference.dataset), range(len(inference.dataset))

            def pieces() -> Iterator[Piece]:
                for row in rows:
                    yield from recognizer.pieces(dataset, [row])
                    inference.advance(1)

            texts = joined_by_row(transcribe(pieces(), inference.notes, inference.runner), rows)
            return {"prediction": list(texts.values())}

        return predicted
