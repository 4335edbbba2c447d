"""Finds the header and the examples among a spreadsheet's rows, as people lay them out."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from benday.base.errors import InputError
from benday.data.tables.formats import ReadOptions
from benday.data.tables.table import ColumnSpec, Table

MOST_TITLE_ROWS = 30
QUOTING = " Put each cell that holds a separator or a quote in double quotes."

#: Yields the rows that are not blank, each with its line. A row with broken quotes is None, and is the last.
Rows = Callable[[], Iterator[tuple[int, list[str] | None]]]


def _width(cells: Sequence[str] | None) -> int:
    return max((place + 1 for place, cell in enumerate(cells or ()) if cell), default=0)


def _count_found(wanted: Sequence[ColumnSpec], cells: Sequence[str] | None) -> int:
    return sum(bool(column.places(cells or ())) for column in wanted)


class Sheet:
    """Rows of cells with a header somewhere near the top. Any rows above that are a title."""

    def __init__(self, name: str, rows: Rows, options: ReadOptions, separator: str, unit: str = "line") -> None:
        def merit(cells: list[str] | None) -> tuple[int, int]:
            found = _count_found(options.wanted, cells)
            return found, 0 if options.wanted and found == len(options.wanted) else _width(cells)

        self._rows, self._options = rows, options
        first = [cells for _, cells in islice(rows(), MOST_TITLE_ROWS)] or [None]
        start = max(range(len(first)), key=lambda number: merit(first[number]))
        self._header = list(map(str, first[start] or []))
        self._start = start + (self._header != [])
        self.table = Table(name, self._header[: _width(self._header)], separator, unit=unit)
        #: How many of the wanted columns its header has, and how many columns in all.
        self.fit = _count_found(options.wanted, self._header), len(self.table.header)
        self.problem: str | None = None

    def _examples(self, inspect: Callable[[list[str]], None]) -> Iterator[tuple[int, list[str]]]:
        name, width, header = self.table.name, len(self.table.header), list(map(str.casefold, self._header))
        names, unit = set(header) - {""}, self.table.unit.title()
        may_be_data = all(map(str.isdecimal, names)) or (self._options.keeps_empty and width == 1)
        for line, cells in islice(self._rows(), self._start, None):
            if cells is None:
                self.problem = f"The row on line {line} of {name} has a quote that is not closed, or not doubled."
                self.problem += QUOTING
            elif len(cells) > width and _width(cells) > width:
                remedy = QUOTING if unit == "Line" else " Give each column a name, or clear the cells."
                too_wide = f"{unit} {line} of {name} has {_width(cells)} cells, and its header {width}.{remedy}"
                self.problem = self.problem or too_wide
            elif may_be_data or set(folded := list(map(str.casefold, cells))) - {""} != names:
                yield line, (cells + [""] * (width - len(cells)))[:width]
            elif folded[:width] != header[:width]:  # files that were joined repeat their header
                self.problem = f"{unit} {line} of {name} is a header with another order of columns. Give all rows one."
            inspect(cells or [])

    def read(self, inspect: Callable[[list[str]], None] = lambda cells: None) -> None:
        """Fill the table, and note the first `problem`. `inspect` sees each row as it was written."""
        self.table.filled(self._examples(inspect))

    def checked_table(self) -> Table:
        for column in self._options.wanted if self.table.header else ():
            self.table.find(column)
        if self.problem:
            raise InputError(self.problem)
        return self.table
