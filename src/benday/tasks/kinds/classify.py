"""One class for each row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benday.api.trainer import Trainer
from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.data.collation.audio import AudioDataset
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import TextDataset
from benday.data.finding.source import DataSource
from benday.data.labels.classes import (
    are_classes,
    choose_classes,
    classes_note,
    first_fault,
    label_key,
    numbered,
    warnings_about_labels,
)
from benday.data.processors.media_files import folder_labels, require_no_empty_class
from benday.data.tables.cells import is_number
from benday.data.tables.table import Table
from benday.ir.types import FLOAT64, Array
from benday.models.model import Model
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import ClassLabels
from benday.tasks.config.model_files import published_labels
from benday.tasks.config.model_tasks import task_config_for_use
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.running import TRIAL_ROWS, trial_scores
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.metrics.class_order import are_placeholders, numerals, require_same_order
from benday.tasks.metrics.logit_adjustment import balancing_offsets
from benday.tasks.metrics.standard import Metrics, class_metrics, pearson, warnings_about_classes
from benday.tasks.reading.files import read_labelled_or_not
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Columns, Defaults, Scored, Task, probabilities
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.training.losses.built_in import CrossEntropy, Loss
from benday.training.losses.distillation import TEACHER, SoftTargets
from benday.training.losses.objectives import Objective

#: A class is rare if another has so many times its rows.
RARE = 4
WEIGHTED_LEARNING_RATE = 2e-5
#: Those of distillation.
TEMPERATURE, SHARE_OF_LABELS = 4.0, 0.5
FEWEST_DISTILLATION_STEPS = 400


class _ByRows(CrossEntropy):
    """Weighted cross entropy, averaged over rows and not over their weights.

    The latter would give a batch with no rare row as much say as any other.
    """

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        terms, weights = super().terms(predictions, labels)
        return terms, (weights > 0).to(weights)


class _OneScore(_ByRows):
    """The loss for a reranker's head, whose one logit is the second class's, against zero for the first."""

    def rows(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, ClassLabels]:
        score = predictions.reshape(-1, 1)
        return super().rows(F.cat([F.zeros_like(score), score], 1), labels)

    def predictions(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        return super().predictions(_of_each_class(scores), labels)


def _of_each_class(scores: Array) -> Array:
    scores = scores.reshape(len(scores), -1).astype(FLOAT64)
    return np.pad(scores, [(0, 0), (1, 0)]) if scores.shape[1] == 1 else scores


class ClassData(TaskData):
    """Reads a class for each row from a column, a folder's name or an array, and weighs rare classes."""

    reads_folders = True
    is_stratified = True
    _warnings: Sequence[str] = ()
    class_weights: Array | None = None
    corrected_bias: str | None = None  # the bias that logit adjustment shifts, by the validation rows
    _has_read_training_set = False
    borrows_names = False  # the data numbers its classes, and the model names them
    share_of_labels: float | None = None  # in the loss, if a teacher has the rest

    @classmethod
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        return are_classes(labels)

    def taught_examples(self, reader: Reader, source: DataSource, teacher: Teacher) -> Dataset:
        teacher.require_task("classify")
        classes, own = teacher.task_config.labels, task_config_for_use(reader.model)
        if (
            not reader.is_fitted
            and own.name == "classify"
            and not are_placeholders(own.labels)
            and own.labels != classes
        ):
            raise ModelError(
                f"The model has the classes {own.labels!r:.100}, and the teacher {classes!r:.100}. Start from a model "
                "with the teacher's classes, or with no head."
            )
        self.task_config.labels, self.is_fitted, is_first = list(classes), True, not reader.is_fitted
        dataset, has_labels = read_labelled_or_not(reader, source)
        logits = dataset.arrays[TEACHER] = teacher.outputs_for(reader, source, len(dataset))
        if not classes or logits.shape[1] != len(classes):
            raise ModelError(f"The teacher gives {logits.shape[1]} scores for {len(classes)} named classes. Check it.")
        if not has_labels:
            dataset.arrays["labels"] = logits.argmax(1)
        if is_first:
            self.share_of_labels = SHARE_OF_LABELS if has_labels else 0
        return dataset

    def labels_in_table(self, table: Table, place: int, model: Model) -> Array:
        cells, declared = table.column(place), table.class_names.get(table.header[place], [])
        known = set(map(label_key, self.task_config.labels))
        if self.is_fitted and known.isdisjoint(map(label_key, declared)):  # the model may know them by their numbers
            cells = table.class_numbers(place)
        if fault := first_fault(cells, self.task_config.labels):
            raise table.fault(fault[0], place, fault[1])
        return self._numbered(cells, table.place_of, model, declared=declared)

    def labels_in_folder(self, folder: Path, images: list[Path], model: Model) -> Array:
        names = folder_labels(folder, images)
        if not self.is_fitted:
            require_no_empty_class(folder, names)
        return self._numbered(names, lambda row: repr(str(images[row])), model, is_exact=True)

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        labels = super().labels_in_arrays(dataset, model)
        if labels.size != len(dataset):
            raise InputError(
                f"The 'labels' of {dataset.name} have the shape {list(labels.shape)}, and classify takes one for each "
                f"row. For a label on each token, pixel or class, leave out {option('task')}: the model then trains "
                "as it is."
            )
        cells = [str(label) for label in labels.ravel().tolist()]
        if fault := first_fault(cells, self.task_config.labels):
            raise InputError(f"In {dataset.name}, row {fault[0]} of 'labels' {fault[1]}.")
        return self._numbered(cells, lambda row: f"row {row} of {dataset.name}", model)

    def _numbered(
        self,
        cells: Sequence[str],
        place_of: Callable[[int], str],
        model: Model,
        is_exact: bool = False,
        declared: Sequence[str] = (),
    ) -> Array:
        if not self.is_fitted:
            published = published_labels(model)
            self.task_config.labels = choose_classes(cells, self.task_config.labels, published, is_exact, declared)
            self.is_fitted, self._warnings = True, warnings_about_labels(cells, self.task_config.labels)
            self._has_read_training_set = True
        names = self.task_config.labels
        is_numbered = not any(map(is_number, names)) and set(cells) <= set(numerals(len(names)))
        if is_numbered and not self._has_read_training_set:  # data sets often number the classes that a model names
            names, self.borrows_names = numerals(len(names)), not are_placeholders(names)
        return numbered(cells, names, place_of)

    def notes(self, training: Dataset) -> list[str]:
        names = self.task_config.labels
        return [classes_note(names, np.bincount(training.arrays["labels"], minlength=len(names))), *self._warnings]

    def put_higher_last(self, model: Model, output: str, training: Dataset) -> None:
        """Order two classes so that a reranker's high score stands for the second.

        The names do not say which class that is, but the model's own outputs do.
        """
        labels, names, self.task_config.has_one_score = training.arrays["labels"], self.task_config.labels, True
        if not all(map(is_number, names)):
            some = np.concatenate([np.flatnonzero(labels == label)[:TRIAL_ROWS] for label in (0, 1)])
            trial = replace(training, arrays=Dataset.batch(training, some))
            rows, logits = trial_scores(model, output, trial, self.device)
            if (pearson(labels[some][rows], logits.ravel()) or 0) < 0:
                training.arrays["labels"], self.task_config.labels = 1 - labels, names[::-1]
        self._warnings = [
            *self._warnings,
            f"The head's one score is kept, and stands for {self.task_config.labels[1]!r}.",
        ]

    def weigh_classes(self, training: Dataset, model: Model, has_validation: bool) -> list[str]:
        names = self.task_config.labels
        counts = np.bincount(training.arrays["labels"], minlength=len(names))
        rarest = int(np.where(counts, counts, counts.max()).argmin())
        if counts.max() < RARE * counts[rarest]:
            return []
        self.class_weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, counts[rarest])
        width = 1 if self.task_config.has_one_score else len(names)
        self.corrected_bias = model.closing_bias(self.task_config.output, width) if has_validation else None
        choice = (
            " The validation rows set how far the head's bias favours them, and the" if self.corrected_bias else " The"
        )
        return [
            f"Rare classes get weights in the loss, up to {self.class_weights[rarest]:.3g} for "
            f"{names[rarest]!r}.{choice} best epoch goes by macro F1. Give {option('class_weights', False)} to weigh "
            "all rows alike."
        ]


class ClassMetrics(TaskMetrics):
    """Accuracy and F1 for classification, with logit adjustment if the classes are weighted."""

    data: ClassData

    @property
    def has_corrections(self) -> bool:
        return bool(self.data.corrected_bias)

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        return np.column_stack([batch["labels"].ravel(), _of_each_class(scores)])

    def corrections(self, trainer: Trainer, observed: Array) -> dict[str, Array]:
        bias, weights = self.data.corrected_bias, self.data.class_weights
        if not bias or bias not in trainer.trainable or weights is None:
            return {}
        offsets = balancing_offsets(observed[:, 1:], observed[:, 0].astype(int), weights)
        offsets = np.diff(offsets) if self.task_config.has_one_score else offsets
        present = trainer.parameters[bias]
        return {bias: present + offsets.reshape(present.shape)}

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        """Return the classification metrics. The loss is without class weights, so that runs can be compared."""
        labels, logits = observed[:, 0].astype(int), observed[:, 1:]
        if self.data.borrows_names:
            require_same_order(labels, logits.argmax(1), self.task_config.labels)
        losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
        return {"loss": float(losses.mean())} | class_metrics(logits.argmax(1), labels, self.task_config.labels)

    def to_minimize(self, metrics: Metrics) -> float:
        return 1 - float(metrics["accuracy" if self.data.class_weights is None else "f1"])

    def errors(self, observed: Array) -> Array:
        labels = observed[:, 0].astype(int)
        is_wrong = observed[:, 1:].argmax(1) != labels
        return np.asarray(is_wrong if self.data.class_weights is None else is_wrong * self.data.class_weights[labels])

    def warnings(self, metrics: Metrics) -> list[str]:
        return warnings_about_classes(metrics, "the commonest class")


class Classify(Task):
    """The task `classify`: one class for each row, trained by cross entropy."""

    name = "classify"
    options_taken = ("teacher",)
    data_class = ClassData
    metrics_class = ClassMetrics
    data: ClassData

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        classes = len(self.task_config.labels)
        is_reranker = classes == 2 and self.task_config.is_of_pairs and head.has_row_scores(1)
        is_reranker &= self.data.share_of_labels is None
        if is_reranker:
            self.data.put_higher_last(head.model, head.logits, training)
        return head.for_classes(self.task_config, keeps=is_reranker or head.has_row_scores(classes))

    def loss(self, kind: str, training: Dataset) -> Loss:
        output, weights = self.task_config.output, self.data.class_weights
        if self.task_config.has_one_score:
            return _OneScore(output, weight=weights)
        return CrossEntropy(output) if weights is None else _ByRows(output, weight=weights)

    def objective(self, training: Dataset) -> Objective | None:
        share = self.data.share_of_labels
        return None if share is None else SoftTargets(self.task_config.output, TEMPERATURE, share)

    def defaults(self, training: Dataset) -> Defaults:
        """Return the defaults, with a lower learning rate for weighted classes that get no `corrections`.

        At the usual one, a pretrained backbone soon learns a few heavy rows by heart.
        """
        usual, is_pretrained = super().defaults(training), isinstance(training, TextDataset | AudioDataset)
        if self.data.share_of_labels is not None:  # a student goes on gaining from a teacher's probabilities
            return replace(usual, fewest_steps=max(usual.fewest_steps, FEWEST_DISTILLATION_STEPS))
        is_uncorrected = self.data.class_weights is not None and not self.data.corrected_bias
        return replace(usual, learning_rate=WEIGHTED_LEARNING_RATE) if is_pretrained and is_uncorrected else usual

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        is_one = self.task_config.has_one_score
        return super().predictions(
            dataset, ((rows, _of_each_class(array) if is_one else array) for rows, array in scored)
        )

    def columns_of(self, scores: Array) -> Columns:
        return super().columns_of(probabilities(scores))
