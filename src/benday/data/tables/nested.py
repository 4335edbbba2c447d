"""Dotted names, such as `translation.en`, which reach into the objects and lists of a column."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from benday.data.tables.table import ColumnSpec, JsonCell, Table, cell_of

MOST_KEYS = 1000


def _outer_names(name: str) -> list[str]:
    """Return the columns that a dotted name could start with: `a` and `a.b` for `a.b.c`."""
    return [name[:place] for place, character in enumerate(name) if character == "." and place]


def with_outer_names(wanted: Sequence[ColumnSpec]) -> list[ColumnSpec]:
    """Return the columns as a file's own header may have them, before any is unpacked."""
    return [
        replace(column, names=(*column.names, *(outer for name in column.names for outer in _outer_names(name))))
        for column in wanted
    ]


def _value_in(table: Table, cell: str) -> Any:
    if isinstance(cell, JsonCell):
        return cell.value
    try:  # a spreadsheet can hold an object only as text
        return json.loads(cell) if table.separator and cell.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def keys_inside(table: Table, place: int) -> list[str]:
    """Return the keys of the objects in a column, in the order in which they first appear."""
    keys: dict[str, None] = {}
    for cell in table.columns[place]:
        if isinstance(value := _value_in(table, cell), dict):
            keys |= dict.fromkeys(value)
        if len(keys) > MOST_KEYS:
            break
    return list(keys)


def _member(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return value[int(key)] if key.isdecimal() and int(key) < len(value) else None
    return value.get(key) if isinstance(value, dict) else None


def _unpack(table: Table, place: int, keys: Sequence[str]) -> None:
    """Replace a column by one for each of those keys."""
    cells, name = table.columns[place], table.header[place]
    table.header[place : place + 1] = [f"{name}.{key}" for key in keys]
    table.columns[place : place + 1] = [
        table.new_column(cell_of(_member(_value_in(table, cell), key)) for cell in cells) for key in keys
    ]


def unpack_nested(table: Table, names: Iterable[str]) -> None:
    """Give the table a column for each dotted name that reaches into one of its columns.

    All keys of such a column are unpacked, so that the others can be chosen, or are named if they are left out.
    """
    names = list(names)
    for name in names:
        for outer in _outer_names(name):
            places = ColumnSpec((outer,)).places(table.header)
            if len(places) != 1 or ColumnSpec((name,)).places(table.header):
                continue
            following = (other[len(outer) + 1 :].partition(".")[0] for other in names if other.startswith(f"{outer}."))
            positions = [key for key in dict.fromkeys(following) if key.isdecimal()]
            if keys := keys_inside(table, places[0]) or positions:
                _unpack(table, places[0], keys)
