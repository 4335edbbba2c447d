"""One number for each row, or several."""

from collections.abc import Mapping, Sequence

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import TextInputs, takes_text
from benday.data.labels.classes import are_classes
from benday.data.tables.cells import numbers
from benday.data.tables.table import Table
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.running import trial_scores
from benday.tasks.metrics.standard import Metrics, regression_metrics
from benday.tasks.task import Columns, Task
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.training.losses.built_in import Loss, StandardizedL1, StandardizedMSE

#: At the usual learning rates, training moves an output by about this much, and no more finely than by its inverse.
REACH = 10


class RegressionData(TaskData):
    """Reads one or more regression targets for each row."""

    @classmethod
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        return not are_classes(labels)

    def labels_in_table(self, table: Table, place: int, model: Model) -> Array:
        return numbers(table, [place], FLOAT32)

    def labels_in_columns(self, table: Table, places: list[int], model: Model) -> Array:
        return numbers(table, places, FLOAT32)

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        labels = super().labels_in_arrays(dataset, model)
        ids = dataset.arrays.get(TextInputs(model.inputs).ids) if takes_text(model.inputs) else None
        if ids is not None and labels.shape[:2] == ids.shape and ids.shape[1] > 1:
            raise InputError(
                f"{dataset.name} has a label for each token, and regress takes numbers for each row. Leave out "
                f"{option('task')}: the model then trains as it is."
            )
        return labels


class RegressionMetrics(TaskMetrics):
    """RMSE, MAE and correlations between the predictions and the targets."""

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        return np.hstack([array.reshape(len(scores), -1) for array in (scores, batch["labels"])])

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        return regression_metrics(*np.hsplit(observed, 2))

    def errors(self, observed: Array) -> Array:
        predicted, labels = np.hsplit(observed, 2)
        return np.asarray(np.square(predicted - labels).sum(1))

    def warnings(self, metrics: Metrics) -> list[str]:
        is_better = "baseline" not in metrics or metrics["rmse"] < metrics["baseline"]["rmse"]
        return [] if is_better else ["The model does no better than always answering the labels' mean."]


class Regress(Task):
    """The task `regress`: one or more numbers for each row, trained by a standardized MSE or L1 loss."""

    name = "regress"
    losses = ("mse", "l1")
    is_regression = needs_float32 = True
    data_class = RegressionData
    metrics_class = RegressionMetrics

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        targets = training.arrays["labels"].reshape(len(training), -1)
        is_reranker = self.task_config.is_of_pairs and targets.shape[1] == 1 and np.abs(targets).max() <= REACH
        keeps = head.has_row_scores(targets.shape[1], head.output)
        if keeps and head.is_linear:
            keeps = (is_reranker and not head.activation) or _can_reach(head, training, self.data.device)
        return head.for_regression(self.task_config, keeps, targets)

    def loss(self, kind: str, training: Dataset) -> Loss:
        variance = float(training.arrays["labels"].var(0, float).mean() or 1)
        return (StandardizedMSE if kind == "mse" else StandardizedL1)(self.task_config.output, variance)

    def columns_of(self, scores: Array) -> Columns:
        return {f"prediction_{number}": column.tolist() for number, column in enumerate(scores.T)}


def _can_reach(head: Head, training: Dataset, device: str) -> bool:
    """Return whether the head already beats the labels' mean, or the labels are near enough for it to learn them."""
    labels = training.arrays["labels"]
    if head.activation:
        return head.activation != "LogSoftmax" and bool(labels.min() >= 0 and labels.max() <= 1)
    rows, found = trial_scores(head.model, head.output, training, device)
    found = found.reshape(labels[rows].shape)
    error, spread = (
        np.sqrt(np.mean(np.square(array - labels[rows], dtype=float))) for array in (found, labels.mean(0))
    )
    return bool(error < 0.9 * spread or (error < REACH and spread > 1 / REACH))
