"""Scores a model in training on the validation set, over all ranks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from benday.api.learner import Learner
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import FLOAT64, Array
from benday.tasks.metrics import Metrics
from benday.tasks.selection import fold_errors
from benday.tasks.task import Task
from benday.training.losses import ClassLoss, CrossEntropy, Loss
from benday.training.recipe import IS_CORRECT, LABEL_LOSSES, Request


class Validation(NamedTuple):
    metrics: Metrics
    errors: list[float] | None  # of each fold of the rows, to compare two steps by


class _BatchResult(NamedTuple):
    """What one rank found in its part of a batch."""

    loss: float  # summed over the labels or rows that `weight` counts
    weight: int
    correct: int
    rows: Array
    observed: Array | None


def share_of(rows: Array, learner: Learner) -> Array:
    """Return this rank's part of a batch."""
    return rows[learner.recipe.rank :: learner.recipe.ranks]


def of_all_ranks(value: Any, learner: Learner) -> list[Any]:
    replicas = learner.replicas
    return replicas.agree(value) if replicas else [value]


def _request_for(loss: Loss | str, task: Task) -> Request:
    """Logits are fetched only for a task's own metrics. Those of a whole vocabulary would outgrow a training step."""
    if isinstance(loss, CrossEntropy) and (task.is_of_language or not task.name):
        return Request("evaluate", (), with_loss=True, scores_labels=True)
    if isinstance(loss, ClassLoss) or (task.name and isinstance(loss, Loss)):
        return Request("evaluate", (loss.tensor,), with_loss=True)
    return Request("evaluate", (), with_loss=True)


def _filled(rows: Array, learner: Learner, batching: Batching) -> Array:
    """Repeat the last row until the batch has a model's fixed size, and a row for each rank."""
    size = batching.size if batching.is_fixed else max(len(rows), learner.recipe.ranks)
    return np.pad(rows, (0, size - len(rows)), "edge")


def largest_batch(learner: Learner, dataset: Dataset, batching: Batching) -> dict[str, Array]:
    """Return this rank's part of the first batch of validation, which has the longest rows."""
    return dataset.batch(share_of(_filled(dataset.batches(batching.size)[0], learner, batching), learner))


def validation_bytes(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> int:
    """Return the memory that scoring the largest batch takes."""
    return learner.bytes_needed(_request_for(learner.loss, task), largest_batch(learner, dataset, batching))


def _score_batch(
    learner: Learner, dataset: Dataset, task: Task, real_rows: Array, filled_rows: Array, batch: dict[str, Array]
) -> _BatchResult:
    """`batch` is this rank's part of `filled_rows`, which are the `real_rows` and then repeats of the last."""
    loss, request = learner.loss, _request_for(learner.loss, task)
    fed, rows = share_of(filled_rows, learner), share_of(real_rows, learner)
    real = slice(len(rows) if len(rows) < len(fed) else None)
    if isinstance(loss, ClassLoss) and len(rows) < len(fed):
        batch[str(loss.labels)][len(rows) :] = loss.ignore_index
    with naming_rows(dataset, fed):
        results = learner.validate(request, batch)
    mean_loss = float(results["loss"])  # over all ranks

    if request.scores_labels:
        assert isinstance(loss, CrossEntropy)
        losses, is_correct = results[LABEL_LOSSES], results[IS_CORRECT]
        counts = batch[str(loss.labels)].reshape(losses.shape) != loss.ignore_index
        if loss.shift:
            losses, is_correct, counts = losses[..., :-1], is_correct[..., :-1], counts[..., 1:]
        count, row_losses = int(counts.sum()), None
        if task.name:
            row_losses = np.where(counts, losses, 0).reshape(len(fed), -1).sum(1, FLOAT64, keepdims=True)[real]
        return _BatchResult(mean_loss * count, count, int(is_correct[counts].sum()), rows, row_losses)

    observed = None
    if task.name and request.outputs and len(rows):
        inputs = {name: array[real] for name, array in batch.items() if array.ndim}
        observed = task.observed(results[request.outputs[0]][real], inputs)
    if isinstance(loss, ClassLoss):
        predicted, labels = loss.predictions(results[loss.tensor], batch[str(loss.labels)])
        return _BatchResult(mean_loss * len(labels), len(labels), int((predicted == labels).sum()), rows, observed)
    total = mean_loss * len(rows)
    if len(real_rows) < len(filled_rows):  # such a loss ignores no row, so what the repeats added is taken away
        repeated = float(learner.validate(request, dataset.batch(np.full_like(fed, real_rows[-1])))["loss"])
        total += (mean_loss - repeated) * (len(fed) - len(rows))
    return _BatchResult(total, len(rows), 0, rows, observed)


def observe(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> tuple[Metrics, Array]:
    """Return the loss and accuracy as if the dataset were one batch, and what the task observes of each row."""
    batches = dataset.batches(batching.size, whole=batching.drops)
    filled = [_filled(rows, learner, batching) for rows in batches]
    fed = dataset.stream([share_of(rows, learner) for rows in filled])
    own = [_score_batch(learner, dataset, task, *given) for given in zip(batches, filled, fed, strict=True)]
    results = [result for of_rank in of_all_ranks(own, learner) for result in of_rank]

    count = max(sum(result.weight for result in results), 1)
    metrics = {"loss": sum(result.loss for result in results) / count}
    if isinstance(learner.loss, ClassLoss) and task.scores_tokens:
        metrics["accuracy"] = sum(result.correct for result in results) / count
    parts = [result.observed for result in results if result.observed is not None]
    if not parts:
        return metrics, np.empty(0)
    observed, rows = np.concatenate(parts, dtype=FLOAT64), np.concatenate([result.rows for result in results])
    # In the order of the rows, whichever rank scored them. A tagger observes words, and numbers them itself.
    return metrics, observed[np.argsort(rows)] if len(observed) == len(rows) else observed


def validate(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> Validation:
    metrics, observed = observe(learner, dataset, batching, task)
    if not math.isfinite(metrics["loss"]):
        return Validation(metrics, None)
    of_answers = task.metrics_of_answers(learner, dataset) if task.scores_answers(learner) else {}
    metrics |= task.metrics(metrics, observed) | of_answers
    errors = task.errors(observed)
    if errors is None:
        return Validation(metrics, None)
    groups = dataset.groups() if len(errors) == len(dataset) else np.arange(len(errors))
    return Validation(metrics, fold_errors(errors, groups))


@contextmanager
def corrected(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> Iterator[None]:
    """Put the task's corrections, such as a shifted bias, in place for the length of the block."""
    metrics, observed = observe(learner, dataset, batching, task)
    values = task.corrections(learner, observed) if math.isfinite(metrics["loss"]) else {}
    before = {name: learner.weight(name).copy() for name in values}
    try:
        for name, value in values.items():
            learner.set_weight(name, value)
        yield
    finally:
        for name, value in before.items():
            learner.set_weight(name, value)
