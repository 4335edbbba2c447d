"""What a table's cells mean: numbers, however a spreadsheet wrote them, and class labels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from benday.data.tables import Table
from benday.ir.types import Array

TRUTHS = {"true": "1", "false": "0"}


def _form(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}' \xa0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


#: By decimal mark.
FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def _value(cell: str, mark: str) -> float:
    return float(re.sub(rf"[^\deE+{mark}-]", "", cell.replace("\u2212", "-")).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in FORMS.values())


def numbers(table: Table, places: Sequence[int]) -> Array:
    """The columns as a matrix. One decimal mark holds for all: that of the first cell which fits only one."""
    columns = [[TRUTHS.get(cell.lower(), cell) for cell in table.column(place)] for place in places]
    fitting = ([mark for mark, form in FORMS.items() if form.fullmatch(cell)] for cells in columns for cell in cells)
    mark = next((marks[0] for marks in fitting if len(marks) == 1), None)
    matrix = np.empty((len(table.rows), len(places)))
    for number, (place, cells) in enumerate(zip(places, columns, strict=True)):
        for row, cell in enumerate(cells):
            if not is_number(cell):
                raise table.fault(
                    row, place, f"holds {cell[:60]!r}, which is not a number. Mend it or remove the column"
                )
            if not FORMS[mark or "."].fullmatch(cell) or (mark is None and "," in cell):
                problem = f"holds {cell!r}, and the file leaves its decimal mark in doubt"
                raise table.fault(row, place, f"{problem}. Save numbers with a point and no thousands separators")
            matrix[row, number] = _value(cell, mark or ".")
    for row, number in np.argwhere(np.abs(matrix) > np.finfo(np.float32).max)[:1]:
        raise table.fault(row, places[number], f"holds {columns[number][row]}, which is too large. Rescale it")
    return matrix


def _spelling(label: str) -> str:
    """1, +1, 1.0 and 1,00 are one label."""
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{1,2})?", label)
    return whole[1] if whole else unicodedata.normalize("NFC", label)


def label_key(label: str) -> str:
    return " ".join(_spelling(label).casefold().split())


def class_names(labels: Iterable[str]) -> list[str]:
    """Labels that differ only in letter case or spacing are one class, under its commonest spelling."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        names.setdefault(label_key(label), _spelling(label))
    order = sorted(names, key=lambda key: (0, _value(key, "."), key) if FORMS["."].fullmatch(key) else (1, 0, key))
    return [names[key] for key in order]
