"""The numbers in a table, however a spreadsheet wrote them."""

import re
from collections.abc import Sequence

import numpy as np

from benday.base.errors import InputError
from benday.data.tables.table import ColumnSpec, JsonCell, Table
from benday.ir.types import FLOAT16, FLOAT64, Array, DType

TRUTHS = {"true": "1", "false": "0"}
INDEX_COLUMNS = ("", "id", "index", "unnamed: 0", "__index_level_0__")
#: Fewer rows may add up to the next by chance.
FEWEST_SUMMED = 5


def _form(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}' \xa0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


#: By decimal mark.
FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def _value(cell: str, mark: str) -> float:
    return float(re.sub(rf"[^\deE+{mark}-]", "", cell.replace("\u2212", "-")).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in FORMS.values())


def _is_typed_number(cell: str) -> bool:
    """Return whether the file stores the cell as a number, which is never in doubt, and not as text."""
    return isinstance(cell, JsonCell) and FORMS["."].fullmatch(cell) is not None


def _decimal_mark(table: Table, places: Sequence[int]) -> str | None:
    """Return the decimal mark of the first cell that fits only one.

    If these columns leave it ambiguous, the others may decide.
    """
    is_in_doubt = False
    for place in (*places, *(other for other in range(len(table.header)) if other not in places)):
        if place not in places and not is_in_doubt:
            return None
        for cell in (cell for cell in table.columns[place] if not cell.isdecimal()):
            marks = [mark for mark, form in FORMS.items() if form.fullmatch(cell)]
            if len(marks) == 1 and (place in places or table.separator in (";", "\t")):
                return marks[0]
            is_in_doubt |= bool(marks) and ("," in cell or "." in cell)
    return None


def numbers(table: Table, places: Sequence[int], dtype: DType = FLOAT64) -> Array:
    """Parse the columns into a matrix. One decimal mark holds for all of them."""
    mark, matrix = _decimal_mark(table, places), np.empty((len(table), len(places)), dtype)
    # Spreadsheets separate by semicolons where the comma is the decimal mark, and 12.500 is then a whole number.
    if mark:
        ambiguous = ""
    elif table.separator == ";":
        ambiguous = ",."
    else:
        ambiguous = ","
    largest = float(np.finfo(np.float16 if dtype == FLOAT16 else np.float32).max)

    def value_of(place: int, row: int, cell: str) -> float:
        if _is_typed_number(cell) and abs(value := float(cell)) <= largest:
            return value
        cell = TRUTHS.get(cell.lower(), cell)
        if not FORMS[mark or "."].fullmatch(cell) or any(character in cell for character in ambiguous):
            if not is_number(cell):
                problem = f"holds {cell[:60]!r}, which is not a number. Fix it, or remove the row or the column"
                raise table.fault(row, place, problem)
            problem = f"holds {cell!r}, and the file leaves its decimal mark in doubt"
            raise table.fault(row, place, f"{problem}. Save it with commas between cells, and no thousands separators")
        if abs(value := _value(cell, mark or ".")) > largest:
            raise table.fault(row, place, f"holds {cell}, which is too large. Rescale it")
        return value

    for number, place in enumerate(places):
        values = (value_of(place, row, cell) for row, cell in enumerate(table.class_numbers(place)))
        matrix[:, number] = np.fromiter(values, FLOAT64, len(table))
    return matrix


def require_no_total(table: Table, matrix: Array) -> None:
    last, rest = matrix[-1], matrix[:-1]
    is_sum = len(rest) >= FEWEST_SUMMED and np.allclose(last, rest.sum(0, FLOAT64), 1e-4, 0)
    if is_sum and (last > rest.max(0)).any():
        raise InputError(
            f"The last row, on {table.place_of(len(table) - 1)}, is the total of the rows above. Remove it or, if it "
            "is an example, move it up."
        )


def feature_columns(table: Table, labels: Sequence[ColumnSpec], width: int | None, notes: list[str]) -> list[int]:
    """Return the columns for a model's `width` inputs.

    Those are all but the label, a row's id, and any surplus columns that hold no number.
    """
    skipped = [place for label in labels for place in label.places(table.header)]
    places = [place for place in range(len(table.header)) if place not in skipped]
    places = [place for place in places if table.header[place] or any(table.columns[place])]
    chosen = [place for place in places if table.header[place].lower() not in INDEX_COLUMNS]
    numeric = [p for p in chosen if any(is_number(TRUTHS.get(cell.lower(), cell)) for cell in table.columns[p])]
    chosen = numeric if width == len(numeric) else chosen
    names, counted = [table.header[place] for place in chosen], list(map(str, range(len(chosen) + 1)))
    is_numbered = chosen != places and names in (counted[:-1], counted[1:])  # as pandas does, beside its index
    if not skipped and (
        all(map(is_number, table.header)) or (names and all(map(is_number, names)) and not is_numbered)
    ):
        raise InputError(f"{table.name} starts with numbers. Add a header row that names each column.")
    if width not in (None, len(chosen)):
        listed = f"{names!r:.300}"
        remedy = "Match them" if width != len(places) else "If the id or index is an input too, give it another name"
        raise InputError(f"The model takes {width} numbers, and {table.name} has {len(chosen)}: {listed}. {remedy}.")
    if chosen != places:
        notes.append(f"Left out the columns {[table.header[place] for place in places if place not in chosen]}.")
    return chosen
