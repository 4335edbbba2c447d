"""CSV and TSV files, as spreadsheets and people save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benday.data.sources.json_files import json_table
from benday.data.tables.decoding import TextFile
from benday.data.tables.formats import ReadOptions, TableFormat
from benday.data.tables.sheets import MOST_TITLE_ROWS, Sheet
from benday.data.tables.table import ColumnSpec, Table, text_cell

#: A separator and a way of quoting. Many TSV files are written with no quoting, and their quotes are text.
DIALECTS = [*((separator, csv.QUOTE_MINIMAL) for separator in ",\t;|"), ("\t", csv.QUOTE_NONE)]
csv.field_size_limit(2**31 - 1)


class SeparatedValues(TableFormat):
    """Reads a table from a CSV or TSV file, and works out its separator, its quoting and which row is its header."""

    suffixes = (".csv", ".tsv", ".tab")

    def read(self, path: Path, options: ReadOptions) -> Table:
        file = TextFile(path, options.encoding, options.notes)
        if re.match(r'\{\s*"', file.start()):
            return json_table(file, options)
        return _read_separated(file, options)


def starts_as_table(path: Path, wanted: ColumnSpec, encoding: str | None) -> bool:
    """Return whether the file's first line has that column beside another, or as a key.

    Spreadsheets save tables as .txt too.
    """
    line = TextFile(path, encoding, []).start().partition("\n")[0].strip()
    cells = re.findall(r'"([^"]*)"\s*:', line) if line.startswith("{") else re.split(r'"?[,\t;|]"?', line.strip('"'))
    return cells != [line.strip('"')] and any(cell.casefold() in map(str.casefold, wanted.names) for cell in cells)


def spreadsheet_cell(text: str) -> str:
    """Trim a spreadsheet's cell. Spaces around it are taken for layout, unless it has several lines, as code has."""
    trimmed = text.strip()
    return text_cell(text) if "\n" in trimmed else trimmed


def _records(file: TextFile, separator: str, quoting: Any, keeps_empty: bool) -> Iterator[tuple[int, list[str] | None]]:
    """Yield the rows that are not blank, each with its line. A row with broken quotes is None, and is the last."""
    lines = (last := raw_line for raw_line in file.lines())
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := list(map(spreadsheet_cell, cells))) or (keeps_empty and last.strip() == '""'):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error:
        yield line, None


def _read_looks_right(sheet: Sheet, quoting: Any) -> bool:
    """Read the sheet, and return whether no row suggests that the file is quoted in another way."""
    looks_right = True

    def inspect(cells: list[str]) -> None:
        nonlocal looks_right
        if quoting == csv.QUOTE_NONE:  # a quoted cell of several lines would fall apart into short rows
            looks_right &= len(cells) >= len(sheet.table.header)
        elif sheet.table.separator == "\t":  # two stray quotes would join the rows between them into one cell
            looks_right &= not any("\t" in cell and "\n" in cell for cell in cells)

    sheet.read(inspect)
    return looks_right


def _likeliest_header(file: TextFile) -> list[str]:
    """Guess the header of a file that has none of the wanted columns.

    It is the first row of the width that most rows have in one dialect.
    """
    best_count, header = 0, list[str]()
    for separator, quoting in DIALECTS:
        rows = [cells for _, cells in islice(_records(file, separator, quoting, False), MOST_TITLE_ROWS) if cells]
        if not rows:
            continue
        header = header or rows[0]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and count > max(best_count, len(rows) / 2):
            best_count, header = count, next(cells for cells in rows if len(cells) == width)
    return header


def _read_separated(file: TextFile, options: ReadOptions) -> Table:
    """Read the file in the dialect whose header fits best. Among equals, the first that reads cleanly wins."""
    sheets = []
    for separator, quoting in DIALECTS:
        rows = partial(_records, file, separator, quoting, options.keeps_empty)
        sheets.append((Sheet(file.name, rows, options, separator), quoting))
    best_fit = max(sheet.fit for sheet, _ in sheets)
    if options.wanted and not best_fit[0] and (header := _likeliest_header(file)):
        Table(file.name, header, ",").find(options.wanted[0])
    attempts = []
    for sheet, quoting in sheets:
        if sheet.fit == best_fit:
            looks_right = _read_looks_right(sheet, quoting)
            if looks_right and not sheet.problem:
                return sheet.checked_table()
            attempts.append(((not sheet.problem, looks_right), sheet))
    return max(attempts, key=lambda attempt: attempt[0])[1].checked_table()
