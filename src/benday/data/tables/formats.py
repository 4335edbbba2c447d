"""Reading a table from a file of any format in `sources/`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import ClassVar, NamedTuple

from benday.base.errors import InputError
from benday.base.registries import registered
from benday.data import sources
from benday.data.tables.decoding import format_suffix
from benday.data.tables.partitions import add_partition_columns, partition_values
from benday.data.tables.table import ColumnSpec, Table

_FORMATS: list[type["TableFormat"]] = []


class ReadOptions(NamedTuple):
    """What a `TableFormat` is told about the file that it reads."""

    #: These columns tell a header from any title above it, and a separator from mere punctuation.
    wanted: Sequence[ColumnSpec]
    encoding: str | None
    notes: list[str]  # for the user, to be added to
    keeps_empty: bool  # a row counts if it spells out its empty value, as in `""` or `{"text": null}`


class TableFormat(ABC):
    """A kind of file that holds a table. Each subclass is registered for its `suffixes`."""

    suffixes: ClassVar[tuple[str, ...]]  # in lower case

    def __init_subclass__(cls) -> None:
        _FORMATS.append(cls)

    @abstractmethod
    def read(self, path: Path, options: ReadOptions) -> Table: ...


def formats_by_suffix() -> dict[str, type[TableFormat]]:
    return {suffix: known for known in registered(_FORMATS, sources) for suffix in known.suffixes}


def has_table_suffix(path: Path) -> bool:
    return format_suffix(path) in formats_by_suffix()


def read_file(path: Path, options: ReadOptions) -> Table:
    """Read a table in the format that the suffix names, or else as CSV."""
    formats = formats_by_suffix()
    return formats.get(format_suffix(path), formats[".csv"])().read(path, options)


def read_files(name: str, paths: Sequence[Path], options: ReadOptions) -> Table:
    """Read the files as one table, with their rows in order. Their columns are matched by name.

    Folders such as `label=good` add a column, as in Hive partitioning.
    """
    if len(paths) == 1:
        return read_file(paths[0], options)
    tables = map(partial(_read_partition, options), paths, partition_values(paths))
    first = next(tables)
    joined = Table(name, list(first.header), first.separator, unit=first.unit, class_names=first.class_names)

    def rows() -> Iterator[tuple[int, Sequence[str]]]:
        row_count = 0
        for table in chain([first], tables):
            joined.files.append((row_count, table.name))
            row_count += len(table)
            yield from zip(table.lines, zip(*_columns_like(first, table), strict=True), strict=True)

    return joined.filled(rows())


def _read_partition(options: ReadOptions, path: Path, values: Mapping[str, str | None]) -> Table:
    in_file = [column for column in options.wanted if not column.places(list(values))]
    table = read_file(path, options._replace(wanted=in_file))
    add_partition_columns(table, values)
    return table


def _columns_like(first: Table, table: Table) -> list[Sequence[str]]:
    """Return the table's columns in the order of the `first` one's, and refuse a table of another kind."""
    own, expected = ([name.casefold() for name in header] for header in (table.header, first.header))
    if not table or not first:
        raise InputError(f"{(table if first else first).name} has no rows of data. Leave that file out.")
    if own != expected and (sorted(own) != sorted(expected) or len(set(own)) < len(own)):
        raise InputError(
            f"{table.name} has the columns {table.header!r:.200}, and {first.name} has {first.header!r:.200}. Give "
            "all files the same columns."
        )
    if table.separator != first.separator:  # it tells how numbers and missing values are spelled
        raise InputError(f"{table.name} has another format or separator than {first.name}. Save all files in one way.")
    return table.columns if own == expected else [table.columns[own.index(name)] for name in expected]
