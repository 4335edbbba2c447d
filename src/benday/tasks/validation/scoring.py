"""Scores a model in training on the validation set, over all ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.base.progress import activity
from benday.data.collation.batching import naming_rows
from benday.data.collation.dataset import Dataset
from benday.ir.types import FLOAT64, Array
from benday.runtime.training.step import RESULTS_BY_LABEL
from benday.tasks.jobs.running import Results
from benday.tasks.metrics.standard import Metrics
from benday.tasks.task import Task
from benday.tasks.validation.best_step import fold_errors
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import ClassLoss, CrossEntropy, Loss
from benday.training.step_spec import IS_CORRECT, LABEL_LOSSES


class Validation(NamedTuple):
    """The result of scoring a model once on the validation set."""

    metrics: Metrics
    errors: list[float] | None  # of each fold of the rows, to compare two steps by


class _BatchResult(NamedTuple):
    """What one rank found in its part of a batch."""

    loss: float  # summed over the labels or rows that `weight` counts
    weight: int
    correct: int
    rows: Array
    observed: Array | None


def validation_outputs(loss: Loss | str | None, task: Task) -> tuple[str, ...]:
    """Return what validation fetches beside the loss.

    Logits are fetched only for a task's own metrics. Those of a whole vocabulary would outgrow a training step.
    """
    if isinstance(loss, CrossEntropy) and (task.is_of_language or not task.name):
        return RESULTS_BY_LABEL
    if isinstance(loss, ClassLoss) or (task.name and isinstance(loss, Loss)):
        return (loss.tensor,)
    return ()


def _score_batch(
    evaluator: Evaluator, dataset: Dataset, task: Task, real_rows: Array, filled_rows: Array, batch: dict[str, Array]
) -> _BatchResult:
    """Score one batch.

    `batch` is this rank's shard of `filled_rows`, which are the `real_rows` and then repeats of the last.
    """
    loss, outputs = evaluator.loss, validation_outputs(evaluator.loss, task)
    fed, rows = evaluator.ranks.shard(filled_rows), evaluator.ranks.shard(real_rows)
    real = slice(len(rows) if len(rows) < len(fed) else None)
    if isinstance(loss, ClassLoss) and len(rows) < len(fed):
        batch[str(loss.labels)][len(rows) :] = loss.ignore_index
    with naming_rows(dataset, fed):
        results = evaluator.evaluate(batch, outputs)
    mean_loss = float(results["loss"])  # over all ranks

    if outputs is RESULTS_BY_LABEL:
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
    if task.name and outputs and len(rows):
        inputs = {name: array[real] for name, array in batch.items() if array.ndim}
        observed = task.metrics.observed(results[outputs[0]][real], inputs)
    if isinstance(loss, ClassLoss):
        predicted, labels = loss.predictions(results[loss.tensor], batch[str(loss.labels)])
        return _BatchResult(mean_loss * len(labels), len(labels), int((predicted == labels).sum()), rows, observed)
    total = mean_loss * len(rows)
    if len(real_rows) < len(filled_rows):  # such a loss ignores no row, so what the repeats added is taken away
        repeated = float(evaluator.evaluate(dataset.batch(np.full_like(fed, real_rows[-1])), outputs)["loss"])
        total += (mean_loss - repeated) * (len(fed) - len(rows))
    return _BatchResult(total, len(rows), 0, rows, observed)


def observe(evaluator: Evaluator, dataset: Dataset, task: Task) -> tuple[Metrics, Array]:
    """Return the loss and accuracy as if the dataset were one batch, and what the task observes of each row."""
    batches = dataset.batches(evaluator.batching.size, whole=evaluator.batching.drops)
    filled = [evaluator.filled(rows) for rows in batches]
    fed = dataset.stream([evaluator.ranks.shard(rows) for rows in filled])
    own = []
    with activity("Scoring", len(batches)) as bar:
        for real_rows, filled_rows, batch in zip(batches, filled, fed, strict=True):
            own.append(_score_batch(evaluator, dataset, task, real_rows, filled_rows, batch))
            bar.advance()
    results = [result for of_rank in evaluator.ranks.all_gather(own) for result in of_rank]

    count = max(sum(result.weight for result in results), 1)
    metrics = {"loss": sum(result.loss for result in results) / count}
    if isinstance(evaluator.loss, ClassLoss) and task.metrics.scores_tokens:
        metrics["accuracy"] = sum(result.correct for result in results) / count
    parts = [result.observed for result in results if result.observed is not None]
    if not parts:
        return metrics, np.empty(0)
    observed, rows = np.concatenate(parts, dtype=FLOAT64), np.concatenate([result.rows for result in results])
    # In the order of the rows, whichever rank scored them. A tagger observes words, and numbers them itself.
    return metrics, observed[np.argsort(rows)] if len(observed) == len(rows) else observed


def outputs_by_batch(evaluator: Evaluator, dataset: Dataset, outputs: Sequence[str]) -> Iterator[Results]:
    """Yield this rank's rows of each batch, and those outputs for them."""
    batches = dataset.batches(evaluator.batching.size)
    fed = [evaluator.ranks.shard(evaluator.filled(rows)) for rows in batches]
    with activity("Scoring", len(batches)) as bar:
        for rows, batch in zip(map(evaluator.ranks.shard, batches), dataset.stream(fed), strict=True):
            results = evaluator.evaluate(batch, outputs)
            yield rows, {name: results[name][: len(rows)] for name in outputs}
            bar.advance()


def _own_loss_metrics(evaluator: Evaluator, dataset: Dataset) -> Metrics:
    """Return the user's loss and its metrics, as if the dataset were one batch."""
    sums, requested = defaultdict[str, float](float), evaluator.settings.outputs
    step_outputs = [requested] if isinstance(requested, str) else list(requested)

    def add(rows: Array, share: float) -> None:
        own_rows = evaluator.ranks.shard(rows)
        with naming_rows(dataset, own_rows):
            results = evaluator.trainer.evaluate(dataset.batch(own_rows), outputs=())  # over all ranks
        count = share * float(results.pop("count", len(rows)))
        sums["count"] += count
        for name in (name for name in results if name not in step_outputs):
            sums[name] += float(results[name]) * count

    batches = dataset.batches(evaluator.batching.size, whole=evaluator.batching.drops)
    with activity("Scoring by your loss", len(batches)) as bar:
        for rows in batches:
            add(filled := evaluator.filled(rows), 1)
            if len(filled) > len(rows):  # what the repeats of the last row added is taken away
                add(np.full_like(filled, rows[-1]), len(rows) / len(filled) - 1)
            bar.advance()
    count = sums.pop("count") or 1
    return {name: total / count for name, total in sums.items()}


def validate(evaluator: Evaluator, dataset: Dataset, task: Task) -> Validation:
    """Return the task's metrics. A user's own loss takes the place of the task's among them, and adds its own."""
    own = _own_loss_metrics(evaluator, dataset) if evaluator.has_own_loss else {}
    if evaluator.loss is None:
        return Validation(own, None)
    if found := task.metrics.scored(evaluator, dataset):
        return Validation(found[0] | own, None if own else fold_errors(found[1], dataset.groups))
    metrics, observed = observe(evaluator, dataset, task)
    if not math.isfinite(metrics["loss"]):
        return Validation(metrics, None)
    of_answers: Metrics = {}
    if task.metrics.scores_answers(evaluator):
        with activity("Generating answers to score"):
            of_answers = task.metrics.of_answers(evaluator, dataset)
    metrics |= task.metrics.compute(metrics, observed) | of_answers
    for name in own.keys() & metrics.keys() - {"loss"}:
        raise InputError(f"The loss function has a metric {name!r}, and so has the task. Give it another name.")
    metrics |= own
    # A language task tells steps apart by its own loss, which is not what a user's loss is after.
    errors = None if own and task.is_of_language else task.metrics.errors(observed)
    if errors is None:
        return Validation(metrics, None)
    groups = dataset.groups if len(errors) == len(dataset) else np.arange(len(errors))
    return Validation(metrics, fold_errors(errors, groups))


@contextmanager
def corrected(evaluator: Evaluator, dataset: Dataset, task: Task) -> Iterator[None]:
    """Put the task's corrections, such as a shifted bias, in place for the length of the block."""
    metrics, observed = observe(evaluator, dataset, task)
    values = task.metrics.corrections(evaluator.trainer, observed) if math.isfinite(metrics["loss"]) else {}
    parameters = evaluator.trainer.parameters
    before = {name: parameters[name] for name in values}
    try:
        parameters.update(values)
        yield
    finally:
        parameters.update(before)
