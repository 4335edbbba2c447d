"""Scoring a trainer on held-out rows, over all its ranks."""

import math
from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.base.errors import ModelError
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import Array
from benday.tasks.description import LANGUAGE_TASKS
from benday.training.losses import MSE, ClassLoss, scored_tensor


def share_of(rows: Array, learner: Learner) -> Array:
    """This rank's part of a batch."""
    return rows[learner.recipe.rank :: learner.recipe.ranks]


def of_all_ranks(value: Any, learner: Learner) -> list[Any]:
    replicas = learner.replicas
    return replicas.agree(value) if replicas else [value]


def _scoring_size(learner: Learner, batching: Batching, task: str | None) -> int:
    """A language model's scores are so large that they are fetched for one row on each rank."""
    return learner.recipe.ranks if task in LANGUAGE_TASKS and not batching.is_fixed else batching.size


def validate(learner: Learner, dataset: Dataset, batching: Batching, task: str | None) -> dict[str, float]:
    """The loss as if the whole dataset were one batch and, for classes, the share of labels predicted."""
    loss, size = learner.loss, _scoring_size(learner, batching, task)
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
    if task in LANGUAGE_TASKS:
        metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
    return metrics | {"rmse": math.sqrt(metrics["loss"])} if task and isinstance(loss, MSE) else metrics


def check_causal(learner: Learner, dataset: Dataset, batching: Batching, ids: str) -> None:
    """A model that sees later tokens would learn to copy them, at a loss near zero."""
    rows = np.resize(dataset.batches(1)[0], _scoring_size(learner, batching, "lm"))
    batch, name = dataset.batch(share_of(rows, learner)), scored_tensor(learner.loss)
    changed = batch[ids].copy()
    changed[:, 1:] = changed[:, 1:] == 0
    first, second = (learner.evaluate(batch | {ids: each}, [name])[name][:, 0].copy() for each in (batch[ids], changed))
    if not np.allclose(first, second, 1e-3, 1e-4, equal_nan=True):
        raise ModelError("The model sees the tokens that it should predict, so it is not causal. Use --task masked-lm.")
