"""A class for each word."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows, RaggedWriter
from benday.data.collation.texts import IGNORED, TOKEN_LABELS
from benday.data.finding.source import DataSource
from benday.data.labels.classes import MISSING, UNLABELLED, classes_note
from benday.data.labels.conll import CONLL_SUFFIXES, is_conll, sentences_in_conll
from benday.data.labels.tagged import MARKED_TAG, OUTSIDE, Sentence, sentences_in_table
from benday.data.tables.columns import Column
from benday.data.tables.decoding import format_suffix
from benday.data.tables.table import ColumnSpec
from benday.ir.types import Array
from benday.models.model import Model
from benday.tasks.config.model_files import published_labels
from benday.tasks.config.processors import tuned_columns
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.metrics.class_order import (
    ROWS_PER_CLASS,
    are_placeholders,
    confirms_order,
    numerals,
    require_same_order,
    scored_batches,
)
from benday.tasks.metrics.entities import entity_metrics, has_scheme
from benday.tasks.metrics.standard import Metrics, warnings_about_classes
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Columns, Defaults, Scored, Task
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics

#: For each row, the number of its first word among all. One is skipped after each sentence.
FIRST_WORDS = "\0first words"
WORD_COLUMNS, TAG_COLUMNS = ("tokens", "words", "text", "sentence"), ("tags", "ner_tags", "labels", "label")


def _is_table(reader: Reader, source: DataSource, words: ColumnSpec) -> bool:
    """Return whether the file has a sentence in each row. Otherwise it is CoNLL or plain text."""
    suffix, named = source.suffix, [*reader.texts_named, *reader.labels_named]
    if source.is_surely_table and suffix not in (".tsv", ".tab"):
        return True
    if named and all(name.isdecimal() for name in named):  # they number CoNLL's columns, unless a header has them
        return suffix not in CONLL_SUFFIXES and all(
            source.starts_as_table(ColumnSpec((name,)), reader.encoding) for name in named
        )
    return bool(named) or (suffix not in CONLL_SUFFIXES and source.starts_as_table(words, reader.encoding))


def _require_tags(first_places: Mapping[str, str], counts: Mapping[str, int], name: str) -> None:
    """Refuse tags that cannot be the classes of a new head."""
    marked = [tag for tag in first_places if MARKED_TAG.fullmatch(tag)]
    unmarked = first_places.keys() - {OUTSIDE, *marked}
    for tag, place in first_places.items():
        subject = f"The tag {tag!r} (near {place})"
        if tag in ("", *MISSING, *UNLABELLED) or (marked and tag in ("_", "-")):
            raise InputError(f"{subject} marks a missing tag. Give each word one.")
        if marked and tag == "0":
            raise InputError(f"{subject} is a zero among names. Write the letter O.")
        if len(marked) > 1 and OUTSIDE in first_places and unmarked == {tag} and counts[tag] == 1:
            raise InputError(f"{subject} is the only one that is not like {marked[0]!r}. Fix or remove it.")
    if len(first_places) < 2 or len({tag.casefold() for tag in first_places}) < len(first_places):
        raise InputError(
            f"{name} has the tags {sorted(first_places)!r:.200}. It needs two or more, each spelled in one way."
        )


class TagData(TaskData):
    """Reads sentences with a tag for each word, from CoNLL text or from a table."""

    reads_own_files = True
    sentence_lengths: Sequence[int] = ()  # the words of each sentence that was read last
    has_read_training = False
    #: The data's tags are numbers, and were given the model's names for those numbers.
    borrows_names = False
    _naming_notes: Sequence[str] = ()

    def _sentences(self, reader: Reader, source: DataSource, with_labels: bool) -> Sequence[Sentence]:
        if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
            raise InputError(
                f"The task tag reads one column of words and one of tags. Give {option('text')} and {option('label')} "
                "once."
            )
        tuned = tuned_columns(reader.model, self.task_config.text) or ()
        words = ColumnSpec(tuple(reader.texts_named) or (*tuned, *WORD_COLUMNS), option("text"), holds_lists=True)
        if _is_table(reader, source, words):
            return self._sentences_in_table(reader, source, words, with_labels)
        found = Column(
            sentence for path in source.paths for sentence in self._sentences_in_text(reader, path, with_labels)
        )
        if not with_labels:
            reader.shown = {"tokens": [sentence.words for sentence in found]}
        return found

    def _sentences_in_text(self, reader: Reader, path: Path, with_labels: bool) -> Iterable[Sentence]:
        """Read a file of CoNLL text or, for predictions, of a sentence on each line."""
        file = reader.text_file(path)
        text, is_named = file.read(), format_suffix(path) in CONLL_SUFFIXES
        word_column, tag_column = (
            int(names[0]) if names else None for names in (reader.texts_named, reader.labels_named)
        )
        if with_labels or word_column is not None or is_conll(text, self.task_config.labels, is_named):
            return sentences_in_conll(text, file.name, with_labels, word_column, tag_column, reader.notes)
        lines = enumerate(text.split("\n"), 1)
        return (Sentence(line.split(), [], f"line {number} of {file.name}") for number, line in lines if line.strip())

    def _sentences_in_table(
        self, reader: Reader, source: DataSource, words: ColumnSpec, with_labels: bool
    ) -> Sequence[Sentence]:
        tags = ColumnSpec(tuple(reader.labels_named) or TAG_COLUMNS, option("label"))
        table = reader.table(source, [words, tags] if with_labels else [words], with_labels)
        word_place, tag_place = table.find(words), table.find(tags) if with_labels else None
        if tag_place is not None:
            reader.note_unread(table, [word_place, tag_place])
        reader.settings().column = table.header[word_place]
        found = Column(sentences_in_table(table, word_place, tag_place))
        if with_labels and len(found) > 1 and all(len(sentence.words) == 1 for sentence in found):
            raise InputError(
                f"{table.name} has one word in each row. Give each row a sentence, or save CoNLL text with no header."
            )
        return found

    def _numbers(self, sentences: Sequence[Sentence], name: str, model: Model) -> dict[str, int]:
        """Return the class number of each tag as the file spells it. The first file fixes the classes."""
        first_places: dict[str, str] = {}
        for sentence in sentences:
            for tag in sentence.tags:
                first_places.setdefault(tag, sentence.place)
        if not first_places:
            raise InputError(f"{name} holds no text. Check the file.")
        if not self.is_fitted:
            self.task_config.labels = self._classes(sentences, first_places, name, model)
            self.borrows_names = not first_places.keys() <= set(self.task_config.labels)
            self.is_fitted = self.has_read_training = True
        names = self.task_config.labels
        if first_places.keys() <= set(names):
            return {tag: number for number, tag in enumerate(names)}
        # Numbers say nothing about the order that was chosen for a training file with names.
        may_be_numbered = self.borrows_names or not self.has_read_training
        if may_be_numbered and first_places.keys() <= set(numerals(len(names))):
            self.borrows_names = True
            return {tag: int(tag) for tag in first_places}
        tag = next(tag for tag in first_places if tag not in names)
        raise InputError(f"The tag {tag!r} (near {first_places[tag]}) is not in the training data. Fix or remove it.")

    def _classes(
        self, sentences: Sequence[Sentence], first_places: Mapping[str, str], name: str, model: Model
    ) -> list[str]:
        """Return the names of the classes. A head that has all the tags, by name or by number, keeps its order."""
        known = [self.task_config.labels]
        if model.head_kind in (None, "token-classification"):
            known.append(published_labels(model))
        for names in known:
            if first_places.keys() <= set(names) or first_places.keys() <= set(numerals(len(names))):
                return names
        _require_tags(first_places, Counter(tag for sentence in sentences for tag in sentence.tags), name)
        return sorted(first_places, key=lambda tag: (tag != OUTSIDE, len(tag) if tag.isdecimal() else 0, tag[2:], tag))

    def check_borrowed_names(self, model: Model, output: str | None, training: Dataset) -> None:
        """Keep the model's names for numbered tags only if its head, whose logits are `output`, predicts them."""
        names = self.task_config.labels
        if not self.borrows_names or are_placeholders(names):
            return
        if output and self._head_confirms(model, output, training):
            pairs = ", ".join(f"{number} is {tag}" for number, tag in enumerate(names))
            self._naming_notes = [f"The tags are numbers, and the model's predictions fit its own order: {pairs:.200}."]
        else:
            self.task_config.labels, self.borrows_names = numerals(len(names)), False
            self._naming_notes = [
                "The tags stay numbers, since the model's predictions do not show that the data has its order of "
                f"{', '.join(names):.100}. For tags with names, write the names in the data."
            ]

    def _head_confirms(self, model: Model, output: str, training: Dataset) -> bool:
        rows_by_tag: dict[int, list[int]] = {}
        for row, tags in enumerate(cast(RaggedRows, training.arrays[TOKEN_LABELS])):
            for tag in set(tags.tolist()):
                rows_by_tag.setdefault(tag, []).append(row)
        rows = np.unique([row for tagged in rows_by_tag.values() for row in tagged[:ROWS_PER_CLASS]])
        labels, predicted = [], []
        for logits, batch_labels in scored_batches(model, output, training, rows, self.device):
            labels.append(batch_labels[batch_labels != IGNORED])
            predicted.append(logits.argmax(-1)[batch_labels != IGNORED])
        return confirms_order(np.concatenate(labels), np.concatenate(predicted), len(self.task_config.labels))

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        """Read the sentences as rows of tokens.

        A word's first token has its label, and a long sentence goes on in further rows.
        """
        sentences, settings = self._sentences(reader, source, with_labels), reader.settings()
        numbers = self._numbers(sentences, source.name, reader.model) if with_labels else {}
        rows, labels, firsts, first = RaggedWriter(), RaggedWriter(), [], 0
        self.sentence_lengths = [len(sentence.words) for sentence in sentences]
        with activity("Tokenizing", len(sentences)) as progress:
            for sentence in sentences:
                tags = iter([numbers[tag] for tag in sentence.tags] or [0] * len(sentence.words))
                for ids, starts in settings.word_rows(sentence.words):
                    own = np.zeros_like(ids)
                    own[starts] = [next(tags) + 1 for _ in starts]
                    rows.add(ids)
                    labels.add(own)
                    firsts.append(first)
                    first += len(starts)
                first += 1
                progress.advance()
        arrays = {TOKEN_LABELS: cast(Array, labels.finish()), FIRST_WORDS: np.array(firsts)}
        return reader.tokens(source.name, rows.finish(), arrays, with_labels)

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(
            f"The task tag reads words, and {dataset.name} has arrays. For those, leave out {option('task')}."
        )

    def notes(self, training: Dataset) -> list[str]:
        names, counts = self.task_config.labels, cast(RaggedRows, training.arrays[TOKEN_LABELS]).counts
        notes = [classes_note(names, np.pad(counts, (0, len(names) + 1 - len(counts)))[1:]), *self._naming_notes]
        if not has_scheme(names):
            notes.append("The tags do not mark where entities begin, as B-PER does, so each word counts as one.")
        return notes


class TagMetrics(TaskMetrics):
    """Precision, recall and F1 over the entities that the tags mark."""

    data: TagData

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        is_word = batch["labels"] != IGNORED
        places = batch[FIRST_WORDS][:, None] + is_word.cumsum(1) - 1
        return np.column_stack([array[is_word] for array in (places, scores.argmax(-1), batch["labels"])])

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        places, predicted, labels = observed[np.argsort(observed[:, 0])].T.astype(int)
        names, counts = list(self.task_config.labels), np.bincount(labels)
        if self.data.borrows_names and not self.data.has_read_training and not are_placeholders(names):
            require_same_order(labels, predicted, names, OUTSIDE)
        if are_placeholders(names) and 2 * counts[0] > len(labels):
            names[0] = OUTSIDE  # as an entity, the tag of most words would make any model look good
        gaps = np.flatnonzero(np.diff(places) > 1) + 1

        def spelled(numbers: Array) -> list[str]:
            """Return the tags of all sentences, with `OUTSIDE` between them."""
            return list(np.insert(np.array(names, object)[numbers], gaps, OUTSIDE))

        constant = entity_metrics(spelled(np.full(len(labels), counts.argmax())), spelled(labels), names)
        baseline = {"accuracy": float(counts.max() / len(labels)), "f1": constant["f1"]}
        return entity_metrics(spelled(predicted), spelled(labels), names) | {"baseline": baseline}

    def errors(self, observed: Array) -> Array:
        _, predicted, labels = observed[np.argsort(observed[:, 0])].T
        return np.asarray(predicted != labels)

    def to_minimize(self, metrics: Metrics) -> float:
        return 1 - float(metrics["f1"])

    def warnings(self, metrics: Metrics) -> list[str]:
        return warnings_about_classes(metrics, "the commonest tag")


class Tag(Task):
    """The task `tag`: token classification, with one class for each word."""

    name = "tag"
    data_class = TagData
    metrics_class = TagMetrics
    data: TagData
    metrics: TagMetrics

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        keeps = head.has_token_scores(len(self.task_config.labels))
        self.data.check_borrowed_names(head.model, head.logits if keeps else None, training)
        return head.for_tags(self.task_config, keeps)

    def defaults(self, training: Dataset) -> Defaults:
        """Return defaults with a higher learning rate for a new head.

        At the backbone's, the head is so slow that the backbone learns to call every word outside.
        """
        return Defaults(16, 1e-4, 200, 10, head_factor=30)

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        best = np.zeros(sum(self.data.sentence_lengths) + len(self.data.sentence_lengths), int)
        for rows, logits in scored:
            places, chosen, _ = self.metrics.observed(logits, dataset.batch(rows)).T
            best[places] = chosen
        names = self.task_config.labels
        starts = accumulate((length + 1 for length in self.data.sentence_lengths), initial=0)
        return {
            "prediction": [
                [names[number] for number in best[start : start + length]]
                for start, length in zip(starts, self.data.sentence_lengths, strict=False)
            ]
        }
