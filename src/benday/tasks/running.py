"""Inference over a dataset."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import InputError
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import Array

Results = tuple[Array, dict[str, Array]]


def run_batches(
    runner: Runner, dataset: Dataset, batching: Batching, after_batch: Callable[[int], None]
) -> Iterator[Results]:
    """The row numbers of each batch, and its outputs."""
    batches = dataset.batches(batching.size)
    for rows in batches:
        fed = np.resize(rows, batching.size) if batching.is_fixed else rows
        with naming_rows(dataset, rows):
            results = runner.run(dataset.batch(fed))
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
    """Each output for all rows, in their order. Batches of shorter texts are padded with zeros."""
    rows, results = zip(*batches, strict=True)
    order, whole = np.concatenate(rows), {}
    for name, first in results[0].items():
        if first.shape[:1] != rows[0].shape:
            whole[name] = first
            continue
        extents = np.max([each[name].shape for each in results], axis=0)[1:]
        whole[name] = np.zeros((len(order), *extents), first.dtype)
        for own, each in zip(rows, results, strict=True):
            whole[name][(own, *map(slice, each[name].shape[1:]))] = each[name]
    return whole
