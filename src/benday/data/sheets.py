"""Writes columns as CSV, TSV or JSON Lines."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benday.base.files import replacing
from benday.data.cells import is_number
from benday.data.tables import JsonCell

SHEET_SUFFIXES = (".csv", ".tsv", ".jsonl")
FORMULA_STARTS = (*"=+-@", *"\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def _as_text(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell."""
    cell = json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell
    text = f"{cell:.7g}" if isinstance(cell, float) else str(cell)
    is_risky = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_risky and not is_number(text) else text


def _as_json(cell: Any) -> Any:
    value = cell.value if isinstance(cell, JsonCell) else cell
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_sheet(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    text, rows = io.StringIO(), zip(*columns.values(), strict=True)
    if path.suffix.lower() == ".jsonl":
        for row in rows:
            print(json.dumps(dict(zip(columns, map(_as_json, row), strict=True)), ensure_ascii=False), file=text)
    else:
        writer = csv.writer(text, "excel-tab" if path.suffix.lower() == ".tsv" else "excel")
        writer.writerows(map(_as_text, row) for row in (columns, *rows))
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))
