"""Scoring a trainer on held-out rows, over all its ranks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import FLOAT64, Array
from benday.tasks.metrics import Metrics
from benday.tasks.task import Task
from benday.training.losses import ClassLoss, Loss


def share_of(rows: Array, learner: Learner) -> Array:
    """This rank's part of a batch."""
    return rows[learner.recipe.rank :: learner.recipe.ranks]


def of_all_ranks(value: Any, learner: Learner) -> list[Any]:
    replicas = learner.replicas
    return replicas.agree(value) if replicas else [value]


def scoring_size(learner: Learner, batching: Batching, task: Task) -> int:
    """A language model's scores are so large that they are fetched for one row on each rank."""
    is_large = task.is_of_language and task.scores_tokens
    return learner.recipe.ranks if is_large and not batching.is_fixed else batching.size


def observe(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> tuple[Metrics, Array]:
    """The loss as if the whole dataset were one batch, the accuracy for classes, and what the task has observed."""
    loss, size = learner.loss, scoring_size(learner, batching, task)
    fetched = [loss.tensor] if isinstance(loss, ClassLoss) or (task.name and isinstance(loss, Loss)) else []
    fetched = fetched if task.scores_tokens else []
    total, weight, correct, observed = 0.0, 0, 0, []
    batches = dataset.batches(size, whole=batching.drops)
    fillings = [size - len(each) if batching.is_fixed else 0 for each in batches]  # repeats of the last row
    shares = [share_of(np.pad(each, (0, more), "edge"), learner) for each, more in zip(batches, fillings, strict=True)]
    for chosen, filling, rows, batch in zip(batches, fillings, shares, dataset.stream(shares), strict=True):
        count = len(share_of(chosen, learner))
        if isinstance(loss, ClassLoss) and count < len(rows):
            batch[str(loss.labels)][count:] = loss.ignore_index
        with naming_rows(dataset, rows):
            results = learner.evaluate(batch, fetched)
        if task.name and fetched and count:
            real = slice(count if count < len(rows) else None)
            own = {name: array[real] for name, array in batch.items() if array.ndim}
            observed.append(task.observed(results[fetched[0]][real], own))
        if isinstance(loss, ClassLoss) and not fetched:
            count = int(np.count_nonzero(batch[str(loss.labels)] != loss.ignore_index))
        elif isinstance(loss, ClassLoss):
            predicted, labels = loss.predictions(results.pop(loss.tensor), batch[str(loss.labels)])
            correct, count = correct + int((predicted == labels).sum()), len(labels)
        elif filling:  # such a loss ignores no row, so what the repeats added is taken away
            repeated = float(learner.evaluate(dataset.batch(np.full_like(rows, chosen[-1])), ())["loss"])
            total += (float(results["loss"]) - repeated) * (len(rows) - count)
        total, weight = total + float(results["loss"]) * count, weight + count
    total, weight, correct = np.sum(of_all_ranks((total, weight, correct), learner), axis=0).tolist()
    metrics = {"loss": total / max(weight, 1)}
    if isinstance(loss, ClassLoss) and fetched:
        metrics["accuracy"] = correct / max(weight, 1)
    parts = [each for of_rank in of_all_ranks(observed, learner) for each in of_rank if each is not None]
    return metrics, np.concatenate(parts, dtype=FLOAT64) if parts else np.empty(0)


def validate(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> Metrics:
    metrics, observed = observe(learner, dataset, batching, task)
    if not math.isfinite(metrics["loss"]):
        return metrics
    of_answers = task.metrics_of_answers(learner, dataset) if task.scores_answers(learner) else {}
    return metrics | task.metrics(metrics, observed) | of_answers


@contextmanager
def corrected(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> Iterator[None]:
    """With the task's corrections in place."""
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
