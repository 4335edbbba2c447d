"""Parquet and Arrow files, and the features that the `datasets` library records in them."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.base.extras import import_extra
from benday.data.tables.decoding import opened
from benday.data.tables.formats import ReadOptions, TableFormat
from benday.data.tables.records import table_of_records
from benday.data.tables.table import Table

ROWS_PER_BATCH = 256
READ_BUFFER_BYTES = 1 << 20
#: What `datasets` calls the types of a list.
LIST_FEATURES = ("Sequence", "List", "LargeList")


def _pyarrow(module: str = "") -> Any:
    return import_extra(f"pyarrow{module}", "data", "Reading Parquet and Arrow")


@contextmanager
def _naming_file(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (_pyarrow().ArrowException, OSError) as error:
        raise InputError(f"{str(path)!r} cannot be read as {kind}: {error}. Check that it is whole.") from error


class Parquet(TableFormat):
    suffixes = (".parquet", ".pq")

    def read(self, path: Path, options: ReadOptions) -> Table:
        parquet = _pyarrow(".parquet")
        with opened(path) as file, _naming_file(path, "Parquet"):
            reader = parquet.ParquetFile(file, buffer_size=READ_BUFFER_BYTES, pre_buffer=False)
            batches = reader.iter_batches(ROWS_PER_BATCH, use_threads=False)
            return arrow_table(repr(str(path)), reader.schema_arrow, batches, options.keeps_empty)


class Arrow(TableFormat):
    """Reads both of Arrow's layouts: the file, also called Feather, and the stream that `datasets` saves."""

    suffixes = (".arrow", ".feather")

    def read(self, path: Path, options: ReadOptions) -> Table:
        ipc = _pyarrow(".ipc")
        with opened(path) as file, _naming_file(path, "Arrow"):
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)
            batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            return arrow_table(repr(str(path)), reader.schema, batches, options.keeps_empty)


def arrow_table(name: str, schema: Any, batches: Iterable[Any], keeps_empty: bool) -> Table:
    """Return the table in Arrow's record batches. Classes that `datasets` has numbered get their names."""
    if len(set(schema.names)) < len(schema.names):
        raise InputError(f"{name} has two columns of one name, among {schema.names!r:.200}. Rename one.")
    class_names = _class_names(schema)
    converters = {column.name: _converter(column.type) for column in schema}
    for column, names in class_names.items():
        converters[column] = naming_classes(names)

    def records() -> Iterator[dict[str, Any]]:
        for batch in batches:
            for start in range(0, batch.num_rows, ROWS_PER_BATCH):
                for record in batch.slice(start, ROWS_PER_BATCH).to_pylist():
                    yield {key: None if value is None else converters[key](value) for key, value in record.items()}

    table = table_of_records(name, enumerate(records(), 1), keeps_empty)
    table.class_names = class_names
    return table


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of the classes in each column that `datasets` describes as a ClassLabel, or a list of them."""
    found = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # any program may have written the metadata
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            if isinstance(feature, dict) and feature.get("_type") in LIST_FEATURES:
                feature = feature["feature"]
            elif isinstance(feature, list):
                feature = feature[0]
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and column in schema.names:
                found[column] = list(map(str, feature["names"]))
    return found


def naming_classes(names: list[str]) -> Callable[[Any], Any]:
    """Return a function that names a class number, or a list of them. A row's -1 marks no label, and becomes None."""

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(named, value))
        return names[value] if isinstance(value, int) and 0 <= value < len(names) else value

    return lambda value: None if isinstance(value, int) and value < 0 else named(value)


def _converter(arrow_type: Any) -> Callable[[Any], Any]:
    """Return a function that turns a value of this type, which is not null, into what a JSON file would hold."""
    types = _pyarrow().types
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads
    if types.is_float32(arrow_type):
        return np.float32
    if types.is_map(arrow_type):
        return dict
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        convert_item = _converter(arrow_type.value_type)
        return lambda items: [None if item is None else convert_item(item) for item in items]
    if not types.is_struct(arrow_type):
        return lambda value: value
    members = {member.name: _converter(member.type) for member in arrow_type}
    if members.keys() == {"bytes", "path"}:  # how `datasets` stores an image or a sound
        return lambda file: file["bytes"] or file["path"]
    # Arrow gives each object the keys of all the others, as nulls.
    return lambda record: {key: members[key](value) for key, value in record.items() if value is not None}
