"""Tables from Python's objects: lists, dicts, DataFrames and the `Dataset`s of the `datasets` library.

None of those libraries is imported. An object is known by its methods.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from benday.base.errors import InputError
from benday.data.sources.arrow import ROWS_PER_BATCH, arrow_table, naming_classes
from benday.data.tables.formats import ReadOptions
from benday.data.tables.records import records_in_columns, table_of_records
from benday.data.tables.table import ColumnSpec, Table


def table_in_memory(name: str, rows: Any, options: ReadOptions) -> Table:
    if hasattr(rows, "features") and hasattr(rows, "with_format"):
        return _table_of_dataset(name, rows, options.keeps_empty)
    if hasattr(rows, "to_batches"):
        return arrow_table(name, rows.schema, rows.to_batches(), options.keeps_empty)
    return table_of_records(name, enumerate(_records(name, rows, options), 1), options.keeps_empty)


def _records(name: str, rows: Any, options: ReadOptions) -> Iterable[Any]:
    if hasattr(rows, "itertuples"):
        return _records_of_pandas(name, rows)
    if hasattr(rows, "iter_rows"):  # Polars
        return (record for record in rows.iter_rows(named=True))
    if isinstance(rows, Mapping):
        for key, values in rows.items():
            if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
                raise InputError(
                    f"The column {key!r} of {name} is a {type(values).__name__}. Give a list of values for each "
                    "column, or a list with a dict for each example."
                )
        return records_in_columns(name, {key: _values_of(values) for key, values in rows.items()})
    return _records_of_items(name, _values_of(rows), options.wanted)


def _records_of_items(name: str, items: Iterable[Any], wanted: Sequence[ColumnSpec]) -> Iterator[Mapping[Any, Any]]:
    """Yield the dicts as they are, and any other item as a cell of the one column that the task asks for."""
    names = wanted[0].names if wanted else ("text",)
    text_name = "text" if "text" in names else names[0]
    list_name = "messages" if "messages" in names else names[0]
    item, are_all_paths = None, bool(wanted)  # a model of images wants no column by name, and does take paths
    for item in items:
        are_all_paths = are_all_paths and _is_path(item)
        yield item if isinstance(item, Mapping) else {list_name if isinstance(item, list | tuple) else text_name: item}
    if are_all_paths and item is not None:
        raise InputError(
            f"Each item of {name} names a file or folder, such as {str(item)!r}. To read those, give a list of "
            f"pathlib.Path objects. To read the names themselves as texts, give {{{text_name!r}: [...]}}."
        )


def _is_path(item: object) -> bool:
    """Return whether the item is a path that exists, or a pattern such as *.log that matches one."""
    if not isinstance(item, str | os.PathLike):
        return False
    name = os.fspath(item)
    return os.path.exists(name) or bool(re.search(r"\*\.\w+$", name) and glob.glob(name, recursive=True))


def _values_of(column: Any) -> Any:
    """Return a column's values, with None for those that pandas takes for missing."""
    if not hasattr(column, "isna"):
        return column
    values = column.to_numpy() if column.dtype == "float32" else column  # which iterating would widen
    return [None if is_missing else value for value, is_missing in zip(values, column.isna(), strict=True)]


def _records_of_pandas(name: str, frame: Any) -> Iterator[dict[Any, Any]]:
    if not frame.columns.is_unique:
        raise InputError(f"{name} has two columns of one name, among {list(frame.columns)!r:.200}. Rename one.")
    for start in range(0, len(frame), ROWS_PER_BATCH):
        part = frame.iloc[start : start + ROWS_PER_BATCH]
        yield from records_in_columns(name, {key: _values_of(values) for key, values in part.items()})


def _table_of_dataset(name: str, dataset: Any, keeps_empty: bool) -> Table:
    """Read a `Dataset` from its Arrow table. One that makes its rows on the fly is read row by row."""
    formatting = getattr(dataset, "format", None)
    if isinstance(formatting, dict) and formatting["type"] != "custom":
        batches = dataset.with_format("arrow").iter(ROWS_PER_BATCH)
        return arrow_table(name, dataset.features.arrow_schema, batches, keeps_empty)
    class_names = {}
    for column, feature in (dataset.features or {}).items():
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            class_names[column] = list(map(str, names))
    naming = {column: naming_classes(names) for column, names in class_names.items()}
    records = ({key: naming[key](value) if key in naming else value for key, value in row.items()} for row in dataset)
    table = table_of_records(name, enumerate(records, 1), keeps_empty)
    table.class_names = class_names
    return table
