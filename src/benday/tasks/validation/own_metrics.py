"""A user's own metrics: functions of a model's predictions for the whole validation set, and of the labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.base.progress import activity
from benday.data.collation.batching import Batching, naming_rows
from benday.data.collation.dataset import Dataset
from benday.ir.types import Array
from benday.tasks.metrics.standard import Metrics
from benday.tasks.task import Task
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import ClassLoss

MetricFunction = Callable[[Any, Any], float]


class OwnMetrics:
    """Calls each function as `function(predictions, labels)`, with the dataset's rows in their order.

    Usually those are two arrays: the model's outputs and the labels. Where each token has a label, the logits would
    be too large, so they are two lists with an array for each row: the predicted and the true ids of its scored tokens.
    """

    def __init__(self, functions: Mapping[str, MetricFunction], dataset: Dataset, task: Task, output: str) -> None:
        """`output` names the tensor that has the predictions. A language task's `dataset` must not be packed."""
        given: object = functions
        is_dict = isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
        if not is_dict or not all(map(callable, functions.values())):
            raise InputError(
                f"metrics is {given!r:.100}. Give a dict from names to functions of the predictions and the labels."
            )
        self.functions = dict(functions)
        self._dataset, self._task, self._output = dataset, task, output

    def added_to(self, metrics: Metrics, evaluator: Evaluator) -> Metrics:
        """Return the task's metrics with the user's. Every rank must call it, and all get rank 0's values."""
        for name in self.functions.keys() & metrics.keys():
            raise InputError(f"The validation set has a metric {name!r} already. Give yours another name.")
        predictions, labels = self._predict(evaluator)
        values = {}
        with evaluator.ranks.together():
            for name, function in self.functions.items():
                values[name] = _checked_value(name, function(_copied(predictions), _copied(labels)))
        return metrics | evaluator.ranks.broadcast(values)

    def _predict(self, evaluator: Evaluator) -> tuple[Any, Any]:
        """Return the predictions and the labels, as the functions take them."""
        dataset, ranks = self._dataset, evaluator.ranks
        if self._task.is_of_language and not evaluator.batching.is_fixed:  # one row's logits are large enough
            evaluator = replace(evaluator, batching=Batching(ranks.size, is_fixed=False))
        batches = dataset.batches(evaluator.batching.size, whole=evaluator.batching.drops)
        own_results: dict[int, tuple[Array, Array | None]] = {}
        with activity("Computing your metrics", len(batches)) as bar:
            for rows in batches:
                fed_rows = ranks.shard(evaluator.filled(rows))
                with naming_rows(dataset, fed_rows):
                    batch = dataset.batch(fed_rows)
                    outputs = evaluator.evaluate(batch, [self._output])[self._output]
                results = _split_into_rows(outputs, batch, len(fed_rows), evaluator)
                own_results.update(zip(ranks.shard(rows).tolist(), results, strict=False))  # the rest are repeats
                bar.advance()

        by_row = {row: result for of_rank in ranks.all_gather(own_results) for row, result in of_rank.items()}
        order = sorted(by_row)
        predictions, token_labels = zip(*(by_row[row] for row in order), strict=True)
        if token_labels[0] is not None:
            return list(predictions), list(token_labels)
        labels = dataset.arrays.get("labels")
        return np.stack(predictions), None if labels is None else np.asarray(labels[order])


def _split_into_rows(
    outputs: Array, batch: Mapping[str, Array], rows: int, evaluator: Evaluator
) -> list[tuple[Array, Array | None]]:
    """Return each row's prediction, and the labels of its tokens if it has one for each token."""
    loss = evaluator.loss
    if isinstance(loss, ClassLoss) and outputs.ndim > 2:
        labels = batch[str(loss.labels)]
        return [loss.predictions(outputs[row : row + 1], labels[row : row + 1]) for row in range(rows)]
    if len(outputs) != rows:  # a row of `embed` has several texts, each with its vector
        outputs = outputs.reshape(rows, -1, *outputs.shape[1:])
    return [(output, None) for output in outputs]


def _copied(values: Any) -> Any:
    """Return a copy, so that one function cannot change what the next one gets."""
    if isinstance(values, list):
        return [row.copy() for row in values]
    return None if values is None else values.copy()


def _checked_value(name: str, value: object) -> float:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise InputError(f"The metric {name!r} returned {value!r:.80}. Have it return one number.")
    return float(value)
