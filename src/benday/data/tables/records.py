"""Makes a table of records, which map the names of columns to values."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

from benday.base.errors import InputError
from benday.base.progress import activity
from benday.data.tables.columns import Column, in_chunks
from benday.data.tables.table import JsonCell, Table, cell_of

#: A table has a cell for every key in every row. It is refused where nearly all of a great many would be empty.
MANY_CELLS, MOST_CELLS_PER_VALUE = 1_000_000, 100
MISSING = JsonCell(None)


class RepeatedKeys(dict[str, Any]):
    """An object of a JSON file that has one key twice, which a plain dict would hide."""


def table_of_records(name: str, records: Iterable[tuple[int, Any]], keeps_empty: bool, unit: str = "row") -> Table:
    """Return a table with a column for each key, whatever its letter case. Each record comes with its line or row.

    A record with no value is left out, unless it has a key and `keeps_empty` is set.
    """
    table = Table(name, [], unit=unit)
    columns: dict[str, Column[str]] = {}
    value_count = 0

    def cells_of(line: int, record: Any) -> dict[str, str]:
        """Return the record's cells by their keys in lower case, and add a column for any new key."""
        cells = {}
        for key, value in record.items() if isinstance(record, Mapping) else ():
            folded = str(key).strip().casefold()
            cells[folded] = cell_of(value)
            if folded not in columns:
                table.header.append(str(key).strip())
                columns[folded] = table.new_column(repeat(MISSING, len(table)))
                require_dense(len(table))
        if not isinstance(record, Mapping) or isinstance(record, RepeatedKeys) or len(cells) < len(record):
            raise InputError(
                f"{unit.title()} {line} of {name} is not an object with distinct keys. Write one for each example."
            )
        return cells

    def require_dense(row_count: int) -> None:
        if row_count * len(columns) > max(MANY_CELLS, MOST_CELLS_PER_VALUE * value_count):
            raise InputError(f"The rows of {name} have {len(columns):,} different keys. Give every row the same keys.")

    rows = ((line, cells_of(line, record)) for line, record in records)
    kept = ((line, cells) for line, cells in rows if any(cells.values()) or (keeps_empty and cells))
    with activity(f"Reading {name}") as progress:
        for chunk in in_chunks(kept):
            table.lines.extend(line for line, _ in chunk)
            value_count += sum(len(cells) for _, cells in chunk)
            require_dense(len(table))
            for key, column in columns.items():
                column.add_chunk([cells.get(key, MISSING) for _, cells in chunk])
            progress.advance(len(chunk))
    table.columns = list(columns.values())
    return table


def records_in_columns(name: str, columns: Mapping[Any, Any]) -> Iterable[dict[Any, Any]]:
    """Return the records of a dict that has a list of values for each column."""
    lengths = {key: len(values) for key, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns of {name} differ in length: {lengths!r:.200}. Give each a value for every row.")
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
