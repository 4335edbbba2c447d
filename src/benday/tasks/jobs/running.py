"""Inference over a dataset."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from benday.api.runner import Runner, trial_runner
from benday.base.errors import InputError
from benday.base.sizes import ceil_divide
from benday.data.collation.batching import Batching, naming_rows
from benday.data.collation.dataset import Dataset
from benday.ir.types import Array
from benday.models.model import Model

TRIAL_ROWS = 32
Results = tuple[Array, dict[str, Array]]


def run_batches(
    runner: Runner, dataset: Dataset, batching: Batching, after_batch: Callable[[int], None]
) -> Iterator[Results]:
    """Run the model on the dataset, and yield each batch's row numbers and outputs."""
    batches = dataset.batches(batching.size)
    filled = [np.resize(rows, batching.size) if batching.is_fixed else rows for rows in batches]
    for rows, fed, batch in zip(batches, filled, dataset.stream(filled), strict=True):
        with naming_rows(dataset, rows):
            results = runner.run(batch)
        for name, array in results.items():
            if array.shape[:1] == fed.shape:
                results[name] = array[: len(rows)]
            elif len(batches) > 1 or len(fed) > len(rows):
                raise InputError(
                    f"The output {name!r} has shape {list(array.shape)} for {len(fed)} rows, so batches cannot be "
                    f"joined. Run all {len(dataset)} rows as one batch, or choose other outputs."
                )
        yield rows, results
        after_batch(len(rows))


def joined(batches: Iterable[Results]) -> dict[str, Array]:
    """Return each output for all rows, in their order. Batches of shorter texts are padded with zeros."""
    rows, results = zip(*batches, strict=True)
    order, whole = np.concatenate(rows), {}
    for name, first in results[0].items():
        if first.shape[:1] != rows[0].shape:
            whole[name] = first
            continue
        extents = np.max([result[name].shape for result in results], axis=0)[1:]
        whole[name] = np.zeros((len(order), *extents), first.dtype)
        for own, result in zip(rows, results, strict=True):
            whole[name][(own, *map(slice, result[name].shape[1:]))] = result[name]
    return whole


def trial_scores(model: Model, output: str, dataset: Dataset, device: str) -> tuple[Array, Array]:
    """Return some row numbers from all over the data, and the untuned model's output for those rows."""
    size = Batching.choose(model.inputs, None, usual=8).size
    runner = trial_runner(model, output, device)
    rows = np.linspace(0, len(dataset) - 1, ceil_divide(TRIAL_ROWS, size) * size).astype(int)
    batches = (
        {name: array for name, array in dataset.batch(batch_rows).items() if name in model.inputs}
        for batch_rows in rows.reshape(-1, size)
    )
    return rows, np.concatenate([runner.run(batch)[output] for batch in batches])
