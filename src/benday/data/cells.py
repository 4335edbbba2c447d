"""The numbers in a table, however a spreadsheet wrote them."""

import re
from collections.abc import Sequence

import numpy as np

from benday.base.errors import InputError
from benday.data.tables import Table, Wanted
from benday.ir.types import Array

TRUTHS = {"true": "1", "false": "0"}
INDEX_COLUMNS = ("", "id", "index", "unnamed: 0")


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


def feature_columns(table: Table, label: Wanted, width: int | None, notes: list[str]) -> list[int]:
    """The places of a model's `width` inputs: all but the label, a row's id, and spare columns with no number."""
    skipped = label.places(table.header)
    if not skipped and all(map(is_number, table.header)):
        raise InputError(f"{table.name} starts with numbers. Add a header row that names each column.")
    places = [place for place in range(len(table.header)) if place not in skipped]
    places = [place for place in places if table.header[place] or any(row[place] for row in table.rows)]
    chosen = [place for place in places if table.header[place].lower() not in INDEX_COLUMNS]
    numeric = [p for p in chosen if any(is_number(TRUTHS.get(row[p].lower(), row[p])) for row in table.rows)]
    chosen = numeric if width == len(numeric) else chosen
    if width not in (None, len(chosen)):
        listed = f"{[table.header[place] for place in chosen]!r:.300}"
        remedy = "Match them" if width != len(places) else "If the id or index is an input too, give it another name"
        raise InputError(f"The model takes {width} numbers, and {table.name} has {len(chosen)}: {listed}. {remedy}.")
    if chosen != places:
        notes.append(f"Left out the columns {[table.header[place] for place in places if place not in chosen]}.")
    return chosen
