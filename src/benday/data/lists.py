"""Cells that hold several names."""

import ast
import re

from benday.data.classes import LIST, MISSING
from benday.data.tables import JsonCell, Table


def listed(table: Table, row: int, place: int, separator: str | None) -> list[str]:
    """With no `separator`, spaces part the items of plain text. A list may be JSON's or Python's."""
    cell = table.columns[place][row]
    if not cell.startswith("["):
        if cell in MISSING or (separator and LIST.fullmatch(cell)):
            raise table.fault(
                row, place, f"holds {cell[:40]!r}. Write a list, or names with {separator or 'spaces'} between them"
            )
        return [each.strip() for each in cell.split(separator) if each.strip()]
    try:
        items = cell.value if isinstance(cell, JsonCell) else ast.literal_eval(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        items = None
    # Python joins 'a' 'b', which is how NumPy prints two names.
    is_numpys = not isinstance(cell, JsonCell) and re.search(r"\w' '", cell)
    if not isinstance(items, list) or any(type(each) not in (str, int, float, bool) for each in items) or is_numpys:
        raise table.fault(row, place, f"holds {cell[:40]!r}, which is no list of names. Write it as JSON")
    return [str(each).strip() for each in items]
