"""A text for each text, from an encoder and a decoder."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.chat.verdicts import without_rejected_rows
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import DECODER_IDS, DECODER_MASK, REFERENCES, TARGETS, TargetDataset
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import TOKENS, TextDataset
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.data.tables.table import ColumnSpec, Table
from benday.data.tables.text_columns import require_no_missing_text, require_plain_text, require_whole_text
from benday.generation.logits_processors import LogitsProcessors
from benday.ir.network import Signature
from benday.ir.types import INT64, Array
from benday.models.model import Model
from benday.models.pretrained.registry import can_take_head
from benday.tasks.config.model_files import settings_beside
from benday.tasks.config.processors import tuned_columns
from benday.tasks.config.writing import with_generation_settings
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.text_generator import TextGenerator, generation_settings
from benday.tasks.kinds.language import LanguageData, LanguageMetrics, LanguageTask
from benday.tasks.metrics.standard import Metrics
from benday.tasks.metrics.text import text_metrics
from benday.tasks.reading.missing_columns import showing_command
from benday.tasks.reading.reader import Reader
from benday.tasks.reading.texts import is_table, read_plain_text
from benday.tasks.reading.translations import table_of_pairs
from benday.tasks.task import Defaults
from benday.tasks.validation.evaluator import Evaluator

SOURCES = ("source", "input", "text", "prompt", "src")
TARGET_NAMES = ("target", "output", "summary", "translation", "completion", "tgt")
#: An answer that is scored is cut at so many times the tokens of the longest target, since one that rambles is slow.
MOST_RAMBLING = 2


def _decoder_inputs(model: Model) -> dict[str, Signature]:
    if can_take_head(model, "seq2seq-lm"):
        return {DECODER_IDS: Signature(INT64, None)}  # as its head for this task will have
    if DECODER_IDS not in model.inputs:
        raise ModelError(
            f"The task seq2seq needs an encoder and a decoder in one model, which takes {DECODER_IDS}, such as T5 "
            f"or BART. For a decoder alone, give {option('task', 'chat')} {option('text', 'source')} "
            f"{option('label', 'target')}."
        )
    return {name: signature for name, signature in model.inputs.items() if name in (DECODER_IDS, DECODER_MASK)}


def _allowing_short_texts(model: Model, shortest_target: int) -> Model:
    """Take the least length out of the model's generation settings, if it would forbid a target to end."""
    settings = generation_settings(model)
    if (fewest := LogitsProcessors(settings).fewest_tokens) <= shortest_target:
        return model
    kept = {key: value for key, value in settings.items() if key != "min_new_tokens"}
    if changed := with_generation_settings(model, kept | {"min_length": 0}):
        return changed
    raise ModelError(
        f"The model's generation settings let no text end before {fewest} tokens, and some targets do. Take "
        "min_length out of its generation_config.json, or tune the pretrained model that it was exported from."
    )


class TargetData(LanguageData):
    """Reads a table with a source text and a target text in each row."""

    reads_own_files = True
    usual_length = 256

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
            raise InputError(
                f"For seq2seq, {option('text')} names the column of sources and {option('label')} of targets. Give "
                "each once."
            )
        model, decoder = reader.model, _decoder_inputs(reader.model)
        reader.text_inputs = TextInputs(
            {name: signature for name, signature in model.inputs.items() if name not in decoder}
        )
        tuned = tuned_columns(model, self.task_config.text) or []
        sources = ColumnSpec(tuple(reader.texts_named) or (*tuned[:1], *SOURCES), option("text"))
        if not with_labels and not is_table(reader, source, with_labels, sources):
            return read_plain_text(reader, source, with_labels)
        earlier = self.task_config.label_columns
        targets = ColumnSpec(tuple(reader.labels_named) or (*earlier[:1], *TARGET_NAMES), option("label"))
        if with_labels:
            with showing_command({"text": sources, "label": targets}):
                table, sources, targets = table_of_pairs(reader, source, sources, targets)
                for column in (sources, targets):
                    table.find(column)
        else:
            table = reader.table(source, [sources], with_labels)
        require_plain_text(table, first := table.find(sources))
        if not with_labels:
            return reader.tokens(table.name, reader.rows(table.texts(first, may_be_empty=True), False), {}, False)
        second = table.find(targets)
        table, verdicts = without_rejected_rows(table, [first, second], reader.notes)
        require_whole_text(table, first, [second], writes=False)
        require_plain_text(table, second)
        for place in (first, second):
            require_no_missing_text(table, place)
        reader.note_unread(table, [first, second, *verdicts])
        rows = reader.rows(table.texts(first), with_labels)
        settings = reader.settings()
        settings.column, settings.second_column = table.header[first], None
        self.task_config.label_columns = [table.header[second]]
        inputs = cast(TextDataset, reader.tokens(table.name, rows, {}, with_labels))
        target_rows = RaggedRows.of(self._targets(reader, table, second, decoder[DECODER_IDS]))
        reader.require_known(target_rows)
        references = RaggedRows.of_texts(table.column(second))
        arrays = inputs.arrays | {TARGETS: cast(Array, target_rows), REFERENCES: cast(Array, references)}
        start = self._start(reader)
        return TargetDataset(table.name, arrays, inputs.text_inputs, settings, None, start=start, decoder=decoder)

    def token_rows(self, settings: TextSettings, texts: Sequence[str], trains: bool) -> tuple[list[Array], int]:
        return settings.rows(texts, frame_once=True)

    @staticmethod
    def _targets(reader: Reader, table: Table, place: int, decoder_ids: Signature) -> Iterator[Array]:
        settings, fixed, cut, unspelled = reader.settings().for_targets(), (decoder_ids.shape or "??")[1], 0, []
        longest, specials = fixed if isinstance(fixed, int) else settings.max_length, set(settings.special_ids)
        named: Sequence[int | None] = LogitsProcessors(generation_settings(reader.model)).ends or [
            settings.special("end")
        ]
        if not (ends := [token for token in named if token is not None]):
            raise ModelError("The model has no token that ends a text. Put eos_token_id in its generation_config.json.")
        before, after = settings.frame.before, settings.frame.after
        after = after if after and after[-1] in ends else [*after, ends[0]]
        capacity = max(longest - len(before) - len(after), 1)
        lacking = 0  # targets that get the unknown token, which is special without being spelled
        with activity("Tokenizing the targets", len(table)) as progress:
            for row, target in enumerate(table.texts(place)):
                progress.advance()
                ids = settings.unframed(settings.leading_ids(target))
                ids = ids[:-1] if ids and ids[-1] == after[-1] else ids  # the target may spell its own end token
                cut += len(ids) > capacity
                unspelled += [] if specials.isdisjoint(ids) else [row]
                lacking += any(settings.spelled(token) not in target for token in specials.intersection(ids))
                yield np.array([*before, *ids[:capacity], *after], np.int32)
        reader.note_cut(cut, len(table), "targets")
        if lacking > len(table) / 2:
            raise InputError(
                f"{lacking:,} of the {len(table):,} targets, as on {table.place_of(unspelled[0])}, "
                "have characters that the tokenizer lacks, so the model could never write them. Replace those, or "
                "tune another model."
            )
        if unspelled:
            reader.notes.append(
                f"{len(unspelled):,} targets, as on {table.place_of(unspelled[0])}, have characters "
                "that the tokenizer lacks, or its special tokens. The model's text will be without those."
            )

    @staticmethod
    def _start(reader: Reader) -> int:
        settings, processors = reader.settings(), LogitsProcessors(generation_settings(reader.model))
        if (start := settings.specials.get("start", processors.start)) is None:
            raise ModelError("The model's settings have no decoder_start_token_id. Put it in generation_config.json.")
        settings.specials["start"] = start
        return start

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(
            f"The task seq2seq reads a table of texts, and {dataset.name} has arrays. Leave out {option('task')}."
        )


class AnswerMetrics(LanguageMetrics):
    """Perplexity, and the exact match and chrF of the answers that the model generates."""

    scores_tokens = False

    def scores_answers(self, evaluator: Evaluator) -> bool:
        """Return whether answers can be generated. That takes the whole model, so the weights must not be sharded."""
        return not (evaluator.settings.shard_weights and evaluator.ranks.size > 1)

    def of_answers(self, evaluator: Evaluator, dataset: Dataset) -> Metrics:
        """Generate an answer for each source, and score those.

        The baseline is the better of repeating the source, and of always giving the commonest target.
        """
        assert isinstance(dataset, TargetDataset) and dataset.settings is not None
        ranks, sources, references = evaluator.ranks, dataset.arrays[TOKENS], dataset.references
        most = MOST_RAMBLING * int(cast(RaggedRows, dataset.arrays[TARGETS]).lengths.max())
        with ranks.together():
            text_generator = TextGenerator.of_trainer(evaluator.trainer, dataset.settings)
            rows = ranks.shard(np.arange(len(dataset))).tolist()
            own = dict(zip(rows, text_generator.texts([sources[row].tolist() for row in rows], most), strict=True))
        answers = {row: answer for of_rank in ranks.all_gather(own) for row, answer in of_rank.items()}
        repeated = [text_generator.tokenizer.text_of(source.tolist()) for source in sources]
        constant = [Counter(references).most_common(1)[0][0]] * len(references)
        plain = [text_metrics(guesses, references) for guesses in (repeated, constant)]
        found = text_metrics([answers[row] for row in range(len(dataset))], references)
        return found | {"baseline": {key: max(metrics[key] for metrics in plain) for key in found}}

    def to_minimize(self, metrics: Metrics) -> float:
        return -float(metrics["chrf"]) if "chrf" in metrics else float(metrics["loss"])

    def warnings(self, metrics: Metrics) -> list[str]:
        if "chrf" not in metrics:
            return ["Sharded weights cannot generate, so only the loss was scored. `benday evaluate` scores answers."]
        is_better = any(metrics[key] > value for key, value in metrics["baseline"].items())
        return [] if is_better else ["The model does no better than repeating the source, or one target for all."]


class SequenceToSequence(LanguageTask):
    """The task `seq2seq`: an encoder-decoder model learns to write a target text for each source."""

    name = "seq2seq"
    head_kind = "seq2seq-lm"
    writes_text = True
    _is_t5 = False
    data_class = TargetData
    metrics_class = AnswerMetrics

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        self._is_t5 = settings_beside(head.model, "config.json").get("model_type") in ("t5", "mt5")
        if not isinstance(training, TargetDataset):
            self.data.labels_in_arrays(training, head.model)
        shortest_target = int(cast(RaggedRows, training.arrays[TARGETS]).lengths.min())
        head.model = _allowing_short_texts(head.model, shortest_target)
        return head.for_language(self.head_kind)

    def defaults(self, training: Dataset) -> Defaults:
        """Return the defaults.

        T5 gets a higher learning rate, since its weights are several times as large as other models'.
        """
        return Defaults(16, 1e-3 if self._is_t5 else 3e-4, 300, 10)
