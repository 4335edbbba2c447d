"""A table as named columns of text, whichever file it came from."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from benday.base.errors import InputError, suggest
from benday.data.tables.columns import CELLS_PER_CHUNK, Column


@dataclass(frozen=True)
class ColumnSpec:
    """A column: the names that it may have, in any letter case, and the option that chooses another."""

    names: tuple[str, ...]
    option: str = ""

    def places(self, header: Sequence[str]) -> list[int]:
        """Return the indices of the columns that match.

        Exact spellings win over other letter cases, and earlier names over later ones.
        """
        for name in self.names:
            exact = [i for i, column_name in enumerate(header) if column_name == name]
            loose = [i for i, column_name in enumerate(header) if column_name.casefold() == name.strip().casefold()]
            if loose:
                return exact if exact and len(self.names) == 1 else loose
        return []


class SpelledFloat(float):
    """A JSON number that Python would write in another way, such as 1.50. It keeps the file's text for the model."""

    spelling: str


class JsonCell(str):
    """The text of a JSON value. It keeps the value, so that predictions in JSON can repeat it with its type."""

    value: Any

    def __new__(cls, value: Any) -> "JsonCell":
        cell = super().__new__(cls, "" if value is None else _cleaned(json.dumps(value, ensure_ascii=False)))
        cell.value = value
        return cell

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonCell, (self.value,)


class TrimmedCell(str):
    """A cell without its outer white space, as labels and numbers are read. It keeps the file's text for the model."""

    exact: str

    def __new__(cls, exact: str) -> "TrimmedCell":
        cell = super().__new__(cls, _cleaned(exact))
        cell.exact = exact
        return cell

    def __reduce__(self) -> tuple[Any, ...]:
        return TrimmedCell, (self.exact,)


def exact_text(cell: str) -> str:
    if isinstance(cell, JsonCell) and isinstance(cell.value, SpelledFloat):
        return cell.value.spelling
    return cell.exact if isinstance(cell, TrimmedCell) else cell


def text_cell(text: str) -> str:
    return text if text == _cleaned(text) else TrimmedCell(valid_unicode(text))


@dataclass
class Table:
    """Named columns of text cells, with each row's line in the file for error messages."""

    name: str
    header: list[str]
    separator: str | None = None
    columns: list[Column] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))  # on which each row begins

    def __len__(self) -> int:
        return len(self.lines)

    def filled(self, rows: Iterator[tuple[int, list[str]]]) -> "Table":
        """Fill the table and return it. Each row comes with its line number, and has a cell for each column."""
        self.columns = [Column() for _ in self.header]
        while chunk := list(islice(rows, CELLS_PER_CHUNK)):
            self.lines.extend(line for line, _ in chunk)
            for column, cells in zip(self.columns, zip(*(cells for _, cells in chunk), strict=True), strict=True):
                column.extend(cells)
        return self

    def find(self, wanted: ColumnSpec) -> int:
        places = wanted.places(self.header)
        if len(places) > 1:
            raise InputError(f"{self.name} has {len(places)} columns called {wanted.names[0]!r}. Rename all but one.")
        if not places:
            remedy = f"Name the right one with {wanted.option}" if wanted.option else "Add it"
            raise InputError(
                f"{self.name} has no column {wanted.names[0]!r}; its header is {self.header[:12]!r:.300}. {remedy}, "
                f"or add a header row. {suggest(wanted.names[0], self.header)}"
            )
        return places[0]

    def column(self, place: int, may_be_empty: bool = False) -> Sequence[str]:
        cells = self.columns[place]
        if not may_be_empty and not all(cells):
            raise self.fault(cells.index(""), place, "is empty. Fill it in or remove the row")
        return cells

    def texts(self, place: int, may_be_empty: bool = False) -> Sequence[str]:
        """Return a column as the model is to read it, with the white space that `column` trims."""
        return Column(map(exact_text, self.column(place, may_be_empty)))

    def fault(self, row: int, place: int, problem: str) -> InputError:
        return InputError(f"On line {self.lines[row]} of {self.name}, the column {self.header[place]!r} {problem}.")


def valid_unicode(text: str) -> str:
    """Replace any half of a character, which JSON can spell and a tokenizer cannot read."""
    return text.encode(errors="replace").decode()


def _cleaned(text: str) -> str:
    return valid_unicode(text.replace("\r\n", "\n").strip())
