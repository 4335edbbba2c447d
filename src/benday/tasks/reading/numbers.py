"""A table with a row of numbers for each example."""

import math

from benday.base.errors import ModelError
from benday.data.collation.dataset import Dataset
from benday.data.tables.cells import feature_columns, numbers, require_no_total
from benday.data.tables.table import ColumnSpec, Table
from benday.ir.types import FLOAT32, Array, is_float
from benday.tasks.reading.reader import Reader


def require_numbers_model(reader: Reader) -> None:
    signature, *others = reader.model.inputs.values()
    if others or reader.task.is_of_language or reader.text or not is_float(signature.dtype or FLOAT32):
        raise ModelError(
            f"The model takes {list(reader.model.inputs)}, which is neither token ids nor one row of numbers. "
            "Give it a .npz file, or a folder of images."
        )


def read_numbers(reader: Reader, table: Table, labels: dict[str, Array]) -> Dataset:
    ((name, signature),), with_labels = reader.model.inputs.items(), bool(labels)
    known = [ColumnSpec((column,)) for column in reader.task_config.columns]
    may_change = with_labels and not reader.is_fitted
    if may_change and known and not any(column.places(table.header) for column in known):
        reader.notes.append(f"The model was tuned on other columns. It now takes those of {table.name}, in order.")
        known = []
    row_shape = [extent if isinstance(extent, int) else -1 for extent in (signature.shape or "??")[1:]]
    width = math.prod(row_shape) if -1 not in row_shape else None
    places = list(map(table.find, known)) or feature_columns(table, reader.label_columns, width, reader.notes)
    reader.task_config.columns = [table.header[place] for place in places]
    matrix = numbers(table, places, signature.dtype or FLOAT32)
    if with_labels:
        require_no_total(table, matrix)
        read = {*places, *map(table.find, reader.label_columns)}
        if known and (unread := [name for place, name in enumerate(table.header) if name and place not in read]):
            reader.notes.append(f"Left out the columns {unread!r:.200} of {table.name}, which the model lacks.")
    return Dataset(table.name, {name: matrix.reshape(len(matrix), *row_shape) if width else matrix, **labels})
