"""Chooses the validation set, so that it has no row that the model is also trained on."""

import os
from numbers import Real
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.audio import AudioDataset
from benday.data.collation.dataset import FEWEST_GROUPS, Dataset
from benday.data.collation.images import ImageDataset
from benday.data.finding.finder import Data, find_source
from benday.data.finding.source import DataSource
from benday.data.finding.splits import VALIDATION
from benday.data.processors.media_files import AUDIO, IMAGES
from benday.ir.types import Array
from benday.tasks.reading.files import read_for_training
from benday.tasks.reading.reader import Reader

DEFAULT_SHARE = 0.1
#: With fewer rows than this, a task has no validation set by default.
FEWEST_ROWS = 5
#: Rows that repeat this often cover a small space of inputs, such as a few categories, and the model needs all of it.
MANY_REPEATS, FEW_INPUTS = 20, 100


def split_for_validation(
    dataset: Dataset, validation: Data | float | None, seed: int, reader: Reader
) -> tuple[Dataset, Dataset | None]:
    """Return the training set and the validation set.

    `validation` is other data, a share of the rows, zero for no validation set, or None for the task's default.
    """
    if validation is None:
        return _split_by_default(dataset, seed, reader)
    share = _share_in(validation) if isinstance(validation, str | Real) else None
    if share is None:
        media = IMAGES if isinstance(dataset, ImageDataset) else AUDIO if isinstance(dataset, AudioDataset) else None
        source = find_source(cast(Data, validation), VALIDATION, media, reader.notes)
        return dataset, _read_validation_set(source, dataset, reader)
    if share == 0:
        return dataset, None
    return split(dataset, share, seed, by_class=reader.task.data.is_stratified)


def _share_in(validation: str | Real) -> float | None:
    """Return the share that the argument gives, or None if it names a file."""
    try:
        share = float(validation or 0)
    except (ValueError, TypeError):
        return None
    if isinstance(validation, str) and os.path.exists(validation):
        if 0 <= share < 1:
            raise InputError(
                f"validation is {validation}, which is a share and a file. Write ./{validation}, or else {share:.2e}."
            )
        return None
    if not 0 <= share < 1:
        raise InputError(f"validation is {validation}. Give a file, or a share from 0 up to 1.")
    return share


def _read_validation_set(source: DataSource, training: Dataset, reader: Reader) -> Dataset:
    validation = read_for_training(reader, source)
    if repeated := np.count_nonzero(np.isin(validation.input_hashes(), training.input_hashes())):
        reader.notes.append(
            f"{repeated:,} of the {len(validation):,} rows of {validation.name} have the input of a training row, so "
            "the validation figures partly measure memory."
        )
    return validation


def _split_by_default(dataset: Dataset, seed: int, reader: Reader) -> tuple[Dataset, Dataset | None]:
    task, rows = reader.task, len(dataset)
    if not task.name or rows < FEWEST_ROWS:
        return dataset, None
    groups = dataset.groups
    distinct = int(groups.max()) + 1
    if distinct < min(FEWEST_GROUPS, rows) or (distinct < FEW_INPUTS and rows >= MANY_REPEATS * distinct):
        reader.notes.append(
            f"Only {distinct} of the {rows:,} rows of {dataset.name} are distinct, so all are used for training. To "
            f"score the model, give other rows with {option('validation')}."
        )
        return dataset, None
    wanted = round(min(max(DEFAULT_SHARE * rows, 1), task.data.most_validation_rows))
    return _split_groups(dataset, groups, wanted, seed, task.data.is_stratified)


def split(dataset: Dataset, share: float, seed: int, by_class: bool = False) -> tuple[Dataset, Dataset]:
    """Hold out about `share` of the rows, or of each class's rows. Rows with the same input stay together."""
    wanted = round(len(dataset) * share)
    if not 0 < wanted < len(dataset):
        raise InputError(f"Holding out {share} of {len(dataset)} rows leaves one side empty. Choose another share.")
    groups = dataset.groups
    if not groups.any():
        raise InputError(
            f"All rows of {dataset.name} have one input, so none can be held out. Give {option('validation')} a file, "
            "or 0."
        )
    return _split_groups(dataset, groups, wanted, seed, by_class)


def _split_groups(dataset: Dataset, groups: Array, wanted: int, seed: int, by_class: bool) -> tuple[Dataset, Dataset]:
    """Hold out random groups until they have as near to `wanted` rows as they can."""
    sizes = np.bincount(groups)
    order = np.random.default_rng(seed).permutation(len(sizes))
    if by_class:
        classes = np.empty(len(sizes), dataset.arrays["labels"].dtype)
        classes[groups] = dataset.arrays["labels"]
        order = _with_classes_spread(order, classes)
    order = order[sizes[order] <= max(wanted, sizes.min())]  # a group larger than the validation set always trains
    count = int(np.abs(np.cumsum(sizes[order]) - wanted).argmin()) + 1
    is_chosen = np.zeros(len(sizes), bool)
    is_chosen[order[: min(count, len(sizes) - 1)]] = True
    is_for_validation = is_chosen[groups]
    return (
        dataset.subset(np.flatnonzero(~is_for_validation), dataset.name),
        dataset.subset(np.flatnonzero(is_for_validation), f"the validation part of {dataset.name}"),
    )


def _with_classes_spread(order: Array, classes: Array) -> Array:
    """Reorder the groups so that any first part of them has each class in proportion."""
    order = order[np.argsort(classes[order], kind="stable")]
    places = [(np.arange(count) + 0.5) / count for count in np.bincount(classes) if count]
    return np.asarray(order[np.argsort(np.concatenate(places), kind="stable")])
