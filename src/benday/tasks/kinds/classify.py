"""One class for each row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benday.api.trainer import Trainer
from benday.base.errors import InputError
from benday.data.cells import is_number
from benday.data.classes import are_classes, choose_classes, classes_note, doubts_about, first_fault, numbered
from benday.data.dataset import Dataset
from benday.data.folders import folder_labels, require_no_empty_class
from benday.data.tables import Table
from benday.data.texts import TextDataset
from benday.formats.onnx.document import Document
from benday.formats.pretrained import label_names
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, Array
from benday.ops.compose import cast, concat, reshape, zeros_like
from benday.tasks.checkpoint_heads import label_count, with_label_head
from benday.tasks.class_order import are_placeholders, numerals, require_same_order
from benday.tasks.companions import settings_beside
from benday.tasks.heads import Ending, Headed, with_new_head
from benday.tasks.metrics import Metrics, class_metrics, pearson, warnings_about_classes
from benday.tasks.offsets import balancing_offsets, closing_bias
from benday.tasks.running import TRIAL_ROWS, trial_scores
from benday.tasks.task import Columns, Defaults, Scored, Task, probabilities
from benday.training.losses import CrossEntropy, Loss

#: A class is rare if another has so many times its rows.
RARE = 4
WEIGHTED_RATE = 2e-5


class _ByRows(CrossEntropy):
    """A mean over rows, not over their weights. That would give a batch with no rare row as much say as any other."""

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        terms, weights = super().terms(predictions, labels)
        return terms, cast(weights.apply("Greater", 0), weights.dtype)


class _OneScore(_ByRows):
    """For a reranker's head: its score is the second class's, against zero for the first."""

    def rows(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        score = reshape(predictions, (predictions.size, 1))
        return super().rows(concat([zeros_like(score), score], 1), labels)

    def predictions(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        return super().predictions(_of_each_class(scores), labels)


def _of_each_class(scores: Array) -> Array:
    scores = scores.reshape(len(scores), -1).astype(FLOAT64)
    return np.pad(scores, [(0, 0), (1, 0)]) if scores.shape[1] == 1 else scores


class Classify(Task):
    name = "classify"
    reads_folders = True
    is_stratified = True

    _doubts: Sequence[str] = ()
    _weights: Array | None = None
    _bias: str | None = None  # that the held-out rows correct
    _has_read_training_set = False
    _borrows_names = False  # the data numbers its classes, and the model names them

    @classmethod
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        return are_classes(labels)

    def labels_in_table(self, table: Table, place: int, document: Document) -> Array:
        cells = table.column(place)
        if fault := first_fault(cells, self.description.labels):
            raise table.fault(fault[0], place, fault[1])
        return self._numbered(cells, lambda row: f"line {table.lines[row]} of {table.name}", document)

    def labels_in_folder(self, folder: Path, images: list[Path], document: Document) -> Array:
        names = folder_labels(folder, images)
        if not self.is_settled:
            require_no_empty_class(folder, names)
        return self._numbered(names, lambda row: repr(str(images[row])), document, is_exact=True)

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        labels = super().labels_in_arrays(dataset, document)
        if labels.size != len(dataset):
            raise InputError(
                f"The 'labels' of {dataset.name} have the shape {list(labels.shape)}, and classify takes one for each "
                "row. For a label on each token, pixel or class, leave out --task: the model then trains as it is."
            )
        cells = [str(each) for each in labels.ravel().tolist()]
        if fault := first_fault(cells, self.description.labels):
            raise InputError(f"In {dataset.name}, row {fault[0]} of 'labels' {fault[1]}.")
        return self._numbered(cells, lambda row: f"row {row} of {dataset.name}", document)

    def _numbered(
        self, cells: Sequence[str], place_of: Callable[[int], str], document: Document, is_exact: bool = False
    ) -> Array:
        if not self.is_settled:
            published = label_names(settings_beside(document, "config.json"))
            self.description.labels = choose_classes(cells, self.description.labels, published, is_exact)
            self.is_settled, self._doubts = True, doubts_about(cells, self.description.labels)
            self._has_read_training_set = True
        names = self.description.labels
        is_numbered = not any(map(is_number, names)) and set(cells) <= set(numerals(len(names)))
        if is_numbered and not self._has_read_training_set:  # data sets often number the classes that a model names
            names, self._borrows_names = numerals(len(names)), not are_placeholders(names)
        return numbered(cells, names, place_of)

    def notes(self, training: Dataset) -> list[str]:
        names = self.description.labels
        return [classes_note(names, np.bincount(training.arrays["labels"], minlength=len(names))), *self._doubts]

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        classes = len(self.description.labels)
        may_rerank = classes == 2 and self.description.is_of_pairs
        if document.pretrained:
            keeps = label_count(document) == classes or (may_rerank and label_count(document) == 1)
            if keeps and label_count(document) == 1:
                self._put_higher_last(document, "logits", training)
            return with_label_head(document, self.description, seed, keeps)
        ending = Ending(document, sample)
        if may_rerank and ending.has_width(ending.scores, 1):
            self._put_higher_last(document, ending.scores, training)
        elif not ending.has_width(ending.scores, classes):
            return with_new_head(ending, classes, None, seed)
        return ending.kept(ending.scores)

    def _put_higher_last(self, document: Document, output: str, training: Dataset) -> None:
        """The names do not say which class a high score stands for, but the model's own scores do."""
        labels, names, self.description.has_one_score = training.arrays["labels"], self.description.labels, True
        if not all(map(is_number, names)):
            some = np.concatenate([np.flatnonzero(labels == each)[:TRIAL_ROWS] for each in (0, 1)])
            trial = replace(training, arrays=Dataset.batch(training, some))
            rows, scores = trial_scores(document, output, trial, self.device)
            if (pearson(labels[some][rows], scores.ravel()) or 0) < 0:
                training.arrays["labels"], self.description.labels = 1 - labels, names[::-1]
        self._doubts = [*self._doubts, f"The head's one score is kept, and stands for {self.description.labels[1]!r}."]

    def weigh_classes(self, training: Dataset, document: Document, has_held_out: bool) -> list[str]:
        names = self.description.labels
        counts = np.bincount(training.arrays["labels"], minlength=len(names))
        rarest = int(np.where(counts, counts, counts.max()).argmin())
        if counts.max() < RARE * counts[rarest]:
            return []
        self._weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, counts[rarest])
        width = 1 if self.description.has_one_score else len(names)
        self._bias = closing_bias(document, self.description.output, width) if has_held_out else None
        self.has_corrections = bool(self._bias)
        choice = " The held-out rows set how far the head's bias favours them, and the" if self._bias else " The"
        return [
            f"Rare classes get weights in the loss, up to {self._weights[rarest]:.3g} for {names[rarest]!r}.{choice} "
            "best epoch goes by macro F1. Give --no-class-weights to weigh all rows alike."
        ]

    def loss(self, kind: str, training: Dataset) -> Loss:
        usual = CrossEntropy if self._weights is None else _ByRows
        return (_OneScore if self.description.has_one_score else usual)(self.description.output, weight=self._weights)

    def defaults(self, training: Dataset) -> Defaults:
        """At the usual rate, a pretrained body soon learns a few heavy rows by heart, which needs `corrections`."""
        usual, is_pretrained = super().defaults(training), isinstance(training, TextDataset)
        is_uncorrected = self._weights is not None and not self._bias
        return replace(usual, rate=WEIGHTED_RATE) if is_pretrained and is_uncorrected else usual

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        return np.column_stack([batch["labels"].ravel(), _of_each_class(scores)])

    def corrections(self, trainer: Trainer, observed: Array) -> dict[str, Array]:
        if not self._bias or self._bias not in trainer.trainable or self._weights is None:
            return {}
        offsets = balancing_offsets(observed[:, 1:], observed[:, 0].astype(int), self._weights)
        offsets = np.diff(offsets) if self.description.has_one_score else offsets
        present = trainer.parameters[self._bias]
        return {self._bias: present + offsets.reshape(present.shape)}

    def metrics(self, held_out: Metrics, observed: Array) -> Metrics:
        """The loss is without weights, so that runs can be compared."""
        labels, scores = observed[:, 0].astype(int), observed[:, 1:]
        if self._borrows_names:
            require_same_order(labels, scores.argmax(1), self.description.labels)
        losses = np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(labels)), labels]
        return {"loss": float(losses.mean())} | class_metrics(scores.argmax(1), labels, self.description.labels)

    def metric_to_minimize(self, metrics: Metrics) -> float:
        return 1 - float(metrics["accuracy" if self._weights is None else "f1"])

    def errors(self, observed: Array) -> Array:
        labels = observed[:, 0].astype(int)
        is_wrong = observed[:, 1:].argmax(1) != labels
        return np.asarray(is_wrong if self._weights is None else is_wrong * self._weights[labels])

    def warnings(self, metrics: Metrics) -> list[str]:
        return warnings_about_classes(metrics, "the commonest class")

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        is_one = self.description.has_one_score
        return super().predictions(dataset, ((rows, _of_each_class(each) if is_one else each) for rows, each in scored))

    def columns_of(self, scores: Array) -> Columns:
        return super().columns_of(probabilities(scores))
