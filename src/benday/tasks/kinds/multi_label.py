"""Any number of classes for each row."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.labels.classes import class_names, classes_note, in_declared_order, label_key, warnings_about_labels
from benday.data.labels.flags import FLAGS, flags_in, label_lists
from benday.data.tables.table import Table
from benday.ir.types import FLOAT64, Array
from benday.models.model import Model
from benday.tasks.config.model_files import published_labels
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.metrics.class_order import ROWS_PER_CLASS, are_placeholders, confirms_flags, numerals, scored_batches
from benday.tasks.metrics.standard import Metrics, label_set_metrics, warnings_about_classes
from benday.tasks.task import Columns, Defaults, Scored, Task, in_row_order
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.training.losses.built_in import BinaryCrossEntropy, Loss

#: A name with one of these words is a phrase, such as "arts and crafts", and not a list.
LINKING_WORDS = {"and", "&", "or", "of", "the", "in", "for", "to"}


def _joined_by_spaces(names: Sequence[str], has_empty_rows: bool) -> set[str]:
    """Return the names that seem to be several, with spaces or slashes between them.

    If no row is empty either, every row would have exactly one class. That is so unlike multi-label data that a word
    which two names share is evidence enough.
    """
    words_by_name = {name: frozenset(label_key(name).replace("/", " ").split()) for name in names}
    word_sets = {words for words in words_by_name.values() if words.isdisjoint(LINKING_WORDS)}
    uses = Counter(word for words in word_sets for word in words)
    joined = set()
    for name, words in words_by_name.items():
        if len(words) < 2 or words not in word_sets:
            continue
        is_made_of_names = all(frozenset([word]) in word_sets for word in words)
        extends_a_list = len(words) > 2 and any(words - {word} in word_sets for word in words)
        shares_a_word = any(uses[word] > 1 for word in words)
        if is_made_of_names or extends_a_list or (shares_a_word and not has_empty_rows):
            joined.add(name)
    return joined


def _require_separate_names(table: Table, place: int, rows: Sequence[Sequence[str]], names: Sequence[str]) -> None:
    """Refuse names that are really several, joined by something other than a bar."""
    keys = set(map(label_key, names))
    # If no cell is a list or has a bar, the file gives no sign that it uses the separators that are read.
    has_lists = any(len(items) > 1 for items in rows) or any(cell.startswith("[") for cell in table.columns[place])
    if not has_lists and all(re.fullmatch("[01]+", name) for name in names):
        for row, cell in enumerate(table.columns[place]):
            if re.fullmatch("[01]{2,}", cell):
                problem = f"is {cell:.40}, which may be flags or one class. Write a list, such as [0, 1, 0] or [10]"
                raise table.fault(row, place, problem)
    spaced = set() if has_lists else _joined_by_spaces(names, has_empty_rows=not all(rows))
    parts_by_name = {name: [label_key(part) for part in re.split("[,;]", name)] for name in names}
    uses = Counter(part for parts in parts_by_name.values() for part in set(parts))
    for name, parts in parts_by_name.items():
        is_joined = len(parts) > 1 and set(parts) <= keys
        if not has_lists:
            is_joined |= len(parts) > 1 and any(uses[part] > 1 for part in parts)
        if is_joined or name in spaced:
            raise InputError(
                f"The label {name!r} of {table.name} seems to list others. Put | between them, or write lists in JSON, "
                "also if it is one name."
            )


class LabelSetData(TaskData):
    """Reads a set of classes for each row, from lists of names, lists of flags or a column for each class."""

    takes_sets = True
    _warnings: Sequence[str] = ()
    _lists_classes = False  # the first file did, so in a later one [0, 1] is two classes too
    _borrows_names = False  # the data has flags, and their classes were given the model's names

    def _fit(self, names: list[str], model: Model) -> dict[str, int]:
        """Fit the classes if that is still to do, and return the number of each.

        A head that knows them all, from a tuning or its publisher, keeps its order.
        """
        if not self.is_fitted:
            keys, published = set(map(label_key, names)), published_labels(model)
            known = (order for order in (self.task_config.labels, published) if keys <= set(map(label_key, order)))
            self.task_config.labels, self.is_fitted = next(known, names), True
        return {label_key(name): number for number, name in enumerate(self.task_config.labels)}

    def labels_in_table(self, table: Table, place: int, model: Model) -> Array:
        rows = label_lists(table, place)
        if not self._lists_classes and (matrix := flags_in(table, place, rows)) is not None:
            return self._of_flags(matrix, table.name, model)
        labels = [label for row in rows for label in row]
        names = in_declared_order(class_names(labels), table.class_names.get(table.header[place], ()))
        is_first = not self.is_fitted
        if not names and is_first:
            raise InputError(f"No row of {table.name} has a label. Choose another column with {option('label')}.")
        if is_first:
            _require_separate_names(table, place, rows, names)
        numbers = self._fit(names, model)
        if is_first:
            self._lists_classes, self._warnings = True, warnings_about_labels(labels, self.task_config.labels)
        flags = np.zeros((len(rows), len(numbers)), np.uint8)
        for row, own in enumerate(rows):
            for name in own:
                if label_key(name) not in numbers:
                    raise table.fault(row, place, f"has {name!r}, which is not in the training data. Fix or remove it")
                flags[row, numbers[label_key(name)]] = 1
        return flags

    def labels_in_columns(self, table: Table, places: list[int], model: Model) -> Array:
        names = [table.header[place] for place in places]
        if not self.is_fitted and set(map(label_key, names)) != set(map(label_key, self.task_config.labels)):
            self.task_config.labels = []
        numbers = self._fit(names, model)
        if sorted(map(label_key, names)) != sorted(numbers):
            raise InputError(
                f"The model's classes are {self.task_config.labels!r:.200}. Give a {option('label')} for each."
            )
        flags = np.zeros((len(table), len(places)), np.uint8)
        for place, name in zip(places, names, strict=True):
            for row, cell in enumerate(table.column(place)):
                if (flag := FLAGS.get(label_key(cell))) is None:
                    raise table.fault(row, place, f"holds {cell[:40]!r}. Write 0 or 1")
                flags[row, numbers[label_key(name)]] = flag
        return flags

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        return self._of_flags(super().labels_in_arrays(dataset, model), dataset.name, model)

    def _of_flags(self, flags: Array, source: str, model: Model) -> Array:
        if flags.ndim == 2 and not self.is_fitted:
            known = (self.task_config.labels, published_labels(model))
            names = next((names for names in known if len(names) == flags.shape[1]), numerals(flags.shape[1]))
            self.task_config.labels, self._borrows_names = names, not are_placeholders(names)
        self.is_fitted = True
        if flags.shape[1:] != (len(self.task_config.labels),) or not np.isin(flags, (0, 1)).all():
            raise InputError(f"Each row of {source} needs a 0 or 1 for each class, and has {flags[0].tolist()!r:.80}.")
        return flags.astype(np.uint8)

    def check_borrowed_names(self, model: Model, output: str, training: Dataset) -> None:
        """Keep a head's names for flags only if its logits, in `output`, follow each flag in that flag's place."""
        if not self._borrows_names:
            return
        flags, names = training.arrays["labels"], self.task_config.labels
        rows = np.unique(np.concatenate([np.flatnonzero(column)[:ROWS_PER_CLASS] for column in flags.T] + [[0]]))
        batches = list(scored_batches(model, output, training, rows, self.device))
        scores = np.concatenate([scores.reshape(len(scores), -1) for scores, _ in batches])
        if not confirms_flags(np.concatenate([labels for _, labels in batches]), scores):
            self.task_config.labels = numerals(len(names))
            self._warnings = [
                "The classes are numbered, since the model's scores do not show that the flags have its order of "
                f"{', '.join(names):.100}. For classes with names, list the names in the data."
            ]

    def notes(self, training: Dataset) -> list[str]:
        return [classes_note(self.task_config.labels, training.arrays["labels"].sum(0)), *self._warnings]


class LabelSetMetrics(TaskMetrics):
    """Exact-match accuracy and F1 over sets of classes. A class is predicted where its logit is positive."""

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        return np.hstack([scores.reshape(len(scores), -1) > 0, batch["labels"]])

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        predicted, labels = np.hsplit(observed != 0, 2)
        return label_set_metrics(predicted, labels, self.task_config.labels)

    def errors(self, observed: Array) -> Array:
        predicted, labels = np.hsplit(observed != 0, 2)
        return np.asarray((predicted != labels).sum(1))

    def to_minimize(self, metrics: Metrics) -> float:
        return 1 - float(metrics["f1"])

    def warnings(self, metrics: Metrics) -> list[str]:
        return warnings_about_classes(metrics, "the classes that most rows have")


class MultiLabel(Task):
    """The task `multi-label`: any number of classes for each row, trained by binary cross entropy."""

    name = "multi-label"
    losses = ("binary-cross-entropy",)
    data_class = LabelSetData
    metrics_class = LabelSetMetrics
    data: LabelSetData

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        keeps = head.has_row_scores(len(self.task_config.labels)) and head.activation in (None, "Sigmoid")
        if keeps:
            self.data.check_borrowed_names(head.model, head.logits, training)
        return head.for_classes(self.task_config, keeps, is_multi_label=True)

    def loss(self, kind: str, training: Dataset) -> Loss:
        return BinaryCrossEntropy(self.task_config.output)

    def defaults(self, training: Dataset) -> Defaults:
        """Return defaults with more steps than `classify` has.

        Most flags are zero, so a model first learns to set none.
        """
        usual = super().defaults(training)
        return replace(usual, fewest_steps=max(usual.fewest_steps, 300))

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        logits = in_row_order(scored).reshape(len(dataset), -1).astype(FLOAT64)
        names, probabilities = self.task_config.labels, np.exp(-np.logaddexp(0, -logits))
        chosen = [[names[number] for number in np.flatnonzero(row > 0)] for row in logits]
        return {"prediction": chosen} | {
            f"score_{name}": column.tolist() for name, column in zip(names, probabilities.T, strict=True)
        }
