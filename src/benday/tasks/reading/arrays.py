"""A .npz file or a dict, with an array for each input."""

import math

from benday.base.errors import InputError
from benday.data.collation.arrays import dataset_of_arrays, read_npz
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import TextInputs, takes_text
from benday.data.collation.texts import TextDataset
from benday.data.finding.source import DataSource
from benday.ir.types import Array
from benday.tasks.reading.reader import Reader


def _looks_padded(ids: Array) -> bool:
    """Return whether a row starts or ends with one token twice."""
    return ids.ndim == 2 and ids.shape[1] > 1 and bool((ids[:, [0, -1]] == ids[:, [1, -2]]).any())


def read_arrays(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    label_names = ["labels"] if with_labels else []
    extra = None if reader.reads_all_arrays else label_names
    if len(source.paths) > 1:
        raise InputError(f"Arrays are read from one file, and these are {source.name}. Join them with NumPy.")
    stored = read_npz(source.paths[0]) if source.paths else source.rows
    dataset = dataset_of_arrays(source.name, stored, reader.model.inputs, extra, reader.notes)
    if with_labels:
        _require_like_first(reader, dataset)
    if with_labels and not reader.task.name:
        return dataset
    if with_labels and ("labels" in dataset.arrays or not reader.task.is_of_language):
        dataset.arrays["labels"] = reader.task.data.labels_in_arrays(dataset, reader.model)
    if (
        not takes_text(reader.model.inputs)
        or (text_inputs := TextInputs(reader.model.inputs)).ids not in dataset.arrays
    ):
        return dataset
    mask, ids = text_inputs.named("mask"), dataset.arrays[text_inputs.ids]
    if mask and mask not in dataset.arrays and _looks_padded(ids):
        reader.notes.append(f"{dataset.name} has no {mask!r}, so any padding counts as text. If it has some, add that.")
    labeller = reader.task.data.labeller(reader.settings) if with_labels and "labels" not in dataset.arrays else None
    return TextDataset(
        dataset.name, dataset.arrays, text_inputs, reader.settings() if reader.tokenizer else None, labeller
    )


def _require_like_first(reader: Reader, dataset: Dataset) -> None:
    """Refuse arrays that are unlike those of the first file.

    Validation arrays are not fed until a whole epoch has passed.
    """
    sizes = {name: math.prod(array.shape[1:]) for name, array in dataset.arrays.items()}
    first = reader.row_sizes = reader.row_sizes or sizes
    shapes = ((signature.shape or "??")[1:] for signature in reader.model.inputs.values())
    is_open = any(not isinstance(extent, int) for shape in shapes for extent in shape)
    is_by_row = reader.task.name and not reader.task.is_of_language
    for name, size in first.items():
        if name not in sizes and not reader.task.name:
            raise InputError(f"{dataset.name} has no array {name!r}, which the training data has. Add it.")
        if sizes.get(name, size) != size and (not is_open or (name == "labels" and is_by_row)):
            raise InputError(
                f"{name!r} has rows of size {sizes[name]} in {dataset.name}, and of {size} in the training "
                "data. Save both in the same way."
            )
