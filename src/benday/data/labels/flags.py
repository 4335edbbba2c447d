"""Tells lists of flags, such as [0, 1, 0], from lists of the classes that a row has."""

import re
from collections.abc import Sequence

import numpy as np

from benday.data.labels.classes import MAYBE_MISSING, MISSING, label_key
from benday.data.labels.lists import listed
from benday.data.tables.cells import is_number
from benday.data.tables.table import JsonCell, Table
from benday.ir.types import Array

FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
#: Flags or classes' numbers with spaces, commas or semicolons between them.
JOINED_NUMBERS = re.compile(r"\d+(\.0)?([ ,;]+\d+(\.0)?)+")


def label_lists(table: Table, place: int) -> list[list[str]]:
    """Return the items of each row's label, which may be names, numbers or flags."""
    rows = []
    for row, cell in enumerate(table.columns[place]):
        if isinstance(cell, JsonCell) and cell.value is None:
            raise table.fault(row, place, "is missing. Write [] for a row with no class, or remove the row")
        items = re.split("[ ,;]+", cell) if JOINED_NUMBERS.fullmatch(cell) else listed(table, row, place, "|")
        for item in (item for item in items if item in MISSING):
            raise table.fault(row, place, f"has {item!r}, which marks a missing label. Remove it or the row")
        rows.append([item for item in items if item.strip()])
    return rows


def flags_in(table: Table, place: int, rows: Sequence[Sequence[str]]) -> Array | None:
    """Return the rows as a matrix if they are flags, or None if they list classes. Other numbers are refused."""
    keys = {item: label_key(item) for items in rows for item in items}
    if not keys or not all(key in FLAGS or key in MAYBE_MISSING or is_number(key) for key in keys.values()):
        return None
    lengths = set(map(len, rows))
    repeating = [row for row, items in enumerate(rows) if len({keys[item] for item in items}) < len(items)]
    if set(keys.values()) <= FLAGS.keys():
        if len(lengths) == 1 and lengths != {1}:
            return np.array([[FLAGS[keys[item]] for item in items] for items in rows], np.uint8)
        if repeating:
            usual = len(rows[repeating[0]])
            row = next(row for row, items in enumerate(rows) if len(items) != usual)
            raise table.fault(row, place, f"has {len(rows[row])} flags, and another row {usual}. Give each class one")
        return None

    # Probabilities, ratings and signs have a place for each class too, and would be read as the names of classes.
    are_shares = all(re.fullmatch(r"[01]|0?\.\d+|.*e-\d+", key) for key in keys.values())
    are_signs = set(keys.values()) == {"-1", "1"}
    if len(lengths) == 1 and lengths != {1} and (are_shares or are_signs or repeating):
        row = next(row for row, items in enumerate(rows) if any(keys[item] not in FLAGS for item in items))
        problem = f"holds {table.columns[place][row][:40]!r}. Write a 0 or 1 for each class, or list each class once"
        raise table.fault(row, place, problem)
    return None
