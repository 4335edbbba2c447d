"""Writes columns as CSV, TSV or JSON Lines."""

import csv
import io
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from benday.base.files import replacing
from benday.data.tables.cells import is_number
from benday.data.tables.table import JsonCell

SHEET_SUFFIXES = (".csv", ".tsv", ".jsonl")
FORMULA_STARTS = (*"=+-@", *"\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


#: A spreadsheet needs one of these to call a function or to reach another sheet or program.
CALLING_MARKS = frozenset("(|![")


def _is_formula(text: str) -> bool:
    """Return whether a spreadsheet would evaluate the text. Signs alone, and numbers, stay as they are there."""
    is_signed = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
    has_operand = bool(text.strip("".join(FORMULA_STARTS) + "<>/ \t\r\n"))
    return is_signed and has_operand and not is_number(text)


def _is_harmless(label: str) -> bool:
    """Return whether a class's name, such as +ve or -LRB-, could do nothing in a spreadsheet."""
    return not label.lstrip().startswith(("=", "\uff1d")) and CALLING_MARKS.isdisjoint(label)


def _as_text(cell: Any, exact: Collection[str]) -> str:
    """Return a cell's text, with a leading apostrophe if a spreadsheet would evaluate it. `as_given` removes that."""
    cell = json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell
    text = f"{cell:.7g}" if isinstance(cell, float) else str(cell)
    return f"'{text}" if text not in exact and _is_formula(text.lstrip("'")) else text


def as_given(cell: str) -> str:
    """Return the text that `write_sheet` was given for this cell."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell.lstrip("'")) else cell


def _as_json(cell: Any) -> Any:
    value = cell.value if isinstance(cell, JsonCell) else cell
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_sheet(path: Path, columns: Mapping[str, Sequence[Any]], labels: Collection[str] = ()) -> None:
    """Write the columns in the format that the suffix names. `labels` are class names, which are written exactly."""
    text, rows = io.StringIO(), zip(*columns.values(), strict=True)
    if path.suffix.lower() == ".jsonl":
        for row in rows:
            print(json.dumps(dict(zip(columns, map(_as_json, row), strict=True)), ensure_ascii=False), file=text)
    else:
        writer = csv.writer(text, "excel-tab" if path.suffix.lower() == ".tsv" else "excel")
        exact = {label for label in labels if _is_harmless(label) and not label.startswith("'")}
        writer.writerows([_as_text(cell, exact) for cell in row] for row in (columns, *rows))
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))
