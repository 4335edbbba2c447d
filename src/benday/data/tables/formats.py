"""Reading a table from a file of any format in `sources/`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from benday.base.errors import InputError
from benday.base.registries import registered
from benday.data import sources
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
    return path.suffix.lower() in formats_by_suffix()


def read_table(
    path: Path, wanted: Sequence[ColumnSpec], encoding: str | None, notes: list[str], keeps_empty: bool = False
) -> Table:
    """Read a table in the format that the suffix names, or else as CSV. `ReadOptions` describes the arguments."""
    formats = formats_by_suffix()
    reader = formats.get(path.suffix.lower(), formats[".csv"])()
    table = reader.read(path, ReadOptions(wanted, encoding, notes, keeps_empty))
    if not table:
        raise InputError(f"{table.name} has no rows of data. Give it a header and a row for each example.")
    return table
