"""Cells that hold several names."""

import ast
import json
import math
import re

from benday.data.labels.classes import LIST, MISSING
from benday.data.tables.table import JsonCell, Table

PYTHON_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
#: How NumPy prints an array of numbers, with no commas.
PRINTED_NUMBERS = re.compile(r"\[[-\d.\s]*\]")


def listed(table: Table, row: int, place: int, separator: str | None) -> list[str]:
    """Return the items of a cell: a list in JSON or Python, or plain text split at `separator`, or else at spaces."""
    cell = table.columns[place][row]
    items: list[object] | None
    if isinstance(cell, JsonCell) and isinstance(cell.value, list):
        items = cell.value
    elif (text := cell.strip()).startswith("[") and (text.endswith("]") or separator or LIST.fullmatch(text + "]")):
        items = _parsed(text)
    elif text in MISSING or (separator and LIST.fullmatch(text)):
        problem = f"holds {text[:40]!r}. Write a list, or names with {separator or 'spaces'} between them"
        raise table.fault(row, place, problem)
    else:
        return [item.strip() for item in text.split(separator) if item.strip()]
    if items is None or not all(map(_is_name, items)):
        raise table.fault(row, place, f"holds {cell[:40]!r}, which is no list of names. Write it as JSON")
    return [str(item).strip() or str(item) for item in items]


def _is_name(item: object) -> bool:
    return isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item))


def _parsed(text: str) -> list[object] | None:
    if PRINTED_NUMBERS.fullmatch(text):
        return [number.removesuffix(".") for number in text[1:-1].split()]
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        pass
    try:
        items = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    if not isinstance(items, list):
        return None
    # NumPy prints names with no commas between them, and Python would join those into one.
    is_joined = len(PYTHON_STRING.findall(text)) > sum(isinstance(item, str) for item in items)
    return None if is_joined else items
