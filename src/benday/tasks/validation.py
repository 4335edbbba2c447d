"""Scoring a trainer on held-out rows, over all its ranks."""

from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import Array
from benday.tasks.task import Task
from benday.training.losses import ClassLoss


def share_of(rows: Array, learner: Learner) -> Array:
    """This rank's part of a batch."""
    return rows[learner.recipe.rank :: learner.recipe.ranks]


def of_all_ranks(value: Any, learner: Learner) -> list[Any]:
    replicas = learner.replicas
    return replicas.agree(value) if replicas else [value]


def scoring_size(learner: Learner, batching: Batching, task: Task) -> int:
    """A language model's scores are so large that they are fetched for one row on each rank."""
    return learner.recipe.ranks if task.is_of_language and not batching.is_fixed else batching.size


def validate(learner: Learner, dataset: Dataset, batching: Batching, task: Task) -> dict[str, float]:
    """The loss as if the whole dataset were one batch and, for classes, the share of labels predicted."""
    loss, size = learner.loss, scoring_size(learner, batching, task)
    total, weight, correct = 0.0, 0, 0
    for chosen in dataset.batches(size, whole=batching.drops):
        rows = share_of(np.resize(chosen, size) if batching.is_fixed else chosen, learner)
        batch, count = dataset.batch(rows), len(share_of(chosen, learner))
        if isinstance(loss, ClassLoss) and count < len(rows):  # the repeats that fill a fixed batch
            batch[str(loss.labels)][count:] = loss.ignore_index
        with naming_rows(dataset, rows):
            results = learner.evaluate(batch, [loss.tensor] if isinstance(loss, ClassLoss) else ())
        if isinstance(loss, ClassLoss):
            predicted, labels = loss.predictions(results.pop(loss.tensor), batch[str(loss.labels)])
            correct, count = correct + int((predicted == labels).sum()), len(labels)
        total, weight = total + float(results["loss"]) * count, weight + count
    total, weight, correct = np.sum(of_all_ranks((total, weight, correct), learner), axis=0).tolist()
    metrics = {"loss": total / max(weight, 1)}
    if isinstance(loss, ClassLoss):
        metrics["accuracy"] = correct / max(weight, 1)
    return metrics | task.metrics(loss, metrics)
