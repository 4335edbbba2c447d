"""CSV and TSV files, as spreadsheets and people save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from benday.base.errors import InputError
from benday.data.sources.json_lines import json_table
from benday.data.tables.decoding import lines_of, read_text
from benday.data.tables.formats import ReadOptions, TableFormat
from benday.data.tables.table import ColumnSpec, Table, text_cell

#: A separator and a way of quoting. Many TSV files are written with no quoting, and their quotes are text.
DIALECTS = [*((separator, csv.QUOTE_MINIMAL) for separator in ",\t;|"), ("\t", csv.QUOTE_NONE)]
MOST_TITLE_ROWS = 30
QUOTING = " Put each cell that holds a separator or a quote in double quotes."
csv.field_size_limit(2**31 - 1)


class SeparatedValues(TableFormat):
    """Reads a table from a CSV or TSV file, and works out its separator, its quoting and which row is its header."""

    suffixes = (".csv", ".tsv", ".tab")

    def read(self, path: Path, options: ReadOptions) -> Table:
        text, name = read_text(path, options.encoding, options.notes), repr(str(path))
        if re.match(r'\s*\{\s*"', text):
            return json_table(text, name, options.keeps_empty)
        return _read_separated(text, name, options.wanted, options.keeps_empty)


def starts_as_table(path: Path, wanted: ColumnSpec, encoding: str | None) -> bool:
    """Return whether the file's first line has that column beside another, or as a key.

    Spreadsheets save tables as .txt too.
    """
    line = next(filter(str.strip, lines_of(read_text(path, encoding, []))), "").strip()
    cells = re.findall(r'"([^"]*)"\s*:', line) if line.startswith("{") else re.split(r'"?[,\t;|]"?', line.strip('"'))
    return cells != [line.strip('"')] and any(cell.casefold() in map(str.casefold, wanted.names) for cell in cells)


def _separated_cell(text: str) -> str:
    """Trim a CSV file's cell. Spaces around it are taken for layout, unless it has several lines, as code has."""
    trimmed = text.strip()
    return text_cell(text) if "\n" in trimmed else trimmed


def _records(text: str, separator: str, quoting: Any, keeps_empty: bool) -> Iterator[tuple[int, list[str] | None]]:
    """Yield the rows that are not blank, each with its line. A row with broken quotes is None, and is the last."""
    lines = (last := raw_line for raw_line in lines_of(text))
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := list(map(_separated_cell, cells))) or (keeps_empty and last.strip() == '""'):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error:
        yield line, None


def _width(cells: list[str] | None) -> int:
    return max((place + 1 for place, cell in enumerate(cells or ()) if cell), default=0)


class _Reading:
    """An attempt to read the file in one dialect."""

    def __init__(
        self, text: str, name: str, wanted: Sequence[ColumnSpec], keeps_empty: bool, separator: str, quoting: Any
    ) -> None:
        def merit(cells: list[str] | None) -> tuple[int, int]:
            found = sum(bool(column.places(cells or ())) for column in wanted)
            return found, 0 if wanted and found == len(wanted) else _width(cells)

        self._records, self._quoting = partial(_records, text, separator, quoting, keeps_empty), quoting
        first = [cells for _, cells in islice(self._records(), MOST_TITLE_ROWS)] or [None]
        start = max(range(len(first)), key=lambda i: merit(first[i]))
        self._header = first[start] or []
        self._start = start + (self._header != [])
        self.table = Table(name, self._header[: _width(self._header)], separator)
        self.fit = merit(self._header)[0], len(self.table.header)
        self.problem: str | None = None
        self._is_suspect, self._keeps_empty = False, keeps_empty

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        name, width, header = self.table.name, len(self.table.header), list(map(str.casefold, self._header))
        names = set(header) - {""}
        may_repeat = not all(map(str.isdecimal, names)) and not (self._keeps_empty and width == 1)  # or it may be data
        for line, cells in islice(self._records(), self._start, None):
            if cells is None:
                self.problem = f"The row on line {line} of {name} has a quote that is not closed, or not doubled."
                self.problem += QUOTING
            elif len(cells) > width and _width(cells) > width:
                self.problem = (
                    self.problem or f"Line {line} of {name} has {_width(cells)} cells, and its header {width}.{QUOTING}"
                )
            elif not may_repeat or set(folded := list(map(str.casefold, cells))) - {""} != names:
                yield line, (cells + [""] * (width - len(cells)))[:width]
            elif folded[:width] != header[:width]:  # files that were joined repeat their header
                self.problem = f"Line {line} of {name} is a header with another order of columns. Give all rows one."
            if self._quoting == csv.QUOTE_NONE:  # a quoted cell of several lines would fall apart into short rows
                self._is_suspect |= len(cells or ()) < width
            elif self.table.separator == "\t":  # two stray quotes would join the rows between them into one cell
                self._is_suspect |= any("\t" in cell and "\n" in cell for cell in cells or ())

    def read(self) -> tuple[bool, bool]:
        """Fill the table. Return whether no problem was found, and whether no row suggests another dialect."""
        self.table.filled(self._rows())
        return not self.problem, not self._is_suspect


def _likeliest_header(text: str) -> list[str]:
    """Guess the header of a file that has none of the wanted columns.

    It is the first row of the width that most rows have in one dialect.
    """
    best_count, header = 0, list[str]()
    for separator, quoting in DIALECTS:
        rows = [cells for _, cells in islice(_records(text, separator, quoting, False), MOST_TITLE_ROWS) if cells]
        if not rows:
            continue
        header = header or rows[0]
        width, count = Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and count > max(best_count, len(rows) / 2):
            best_count, header = count, next(cells for cells in rows if len(cells) == width)
    return header


def _read_separated(text: str, name: str, wanted: Sequence[ColumnSpec], keeps_empty: bool) -> Table:
    in_dialect = partial(_Reading, text, name, wanted, keeps_empty)
    readings, best_fit = starmap(in_dialect, DIALECTS), max(reading.fit for reading in starmap(in_dialect, DIALECTS))
    if wanted and not best_fit[0] and (header := _likeliest_header(text)):
        Table(name, header).find(wanted[0])
    reading = max((reading for reading in readings if reading.fit == best_fit), key=_Reading.read)
    for column in wanted if reading.table.header else ():
        reading.table.find(column)
    if reading.problem:
        raise InputError(reading.problem)
    return reading.table
