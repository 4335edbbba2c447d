"""A table as named columns of text, whichever file it came from."""

import hashlib
import io
import json
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from operator import itemgetter
from pathlib import PurePath
from types import MappingProxyType
from typing import Any
from uuid import UUID

import numpy as np

from benday.base.errors import InputError, suggest
from benday.base.progress import activity
from benday.data.caching.scratch import ScratchFile
from benday.data.tables.columns import Column, in_chunks


@dataclass(frozen=True)
class ColumnSpec:
    """A column: the names that it may have, in any letter case, and the option that chooses another."""

    names: tuple[str, ...]
    option: str = ""
    holds_lists: bool = False  # each of its cells is a list, as the words of a sentence are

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


class MissingColumnError(InputError):
    """A table lacks a column that is wanted."""

    header: Sequence[str] = ()  # the columns that it has


class SpelledFloat(float):
    """A JSON number that Python would write in another way, such as 1.50. It keeps the file's text for the model."""

    spelling: str


class JsonCell(str):
    """The JSON text of a value that is no string: a number, a truth value, a list or an object. Null is empty."""

    spelling = ""  # of a `SpelledFloat`
    #: The contents of any files inside the value, by the texts that stand for them there.
    files: Mapping[str, bytes] = MappingProxyType({})

    def __new__(cls, value: Any) -> "JsonCell":
        files: dict[str, bytes] = {}
        if isinstance(value, list | tuple | dict):
            text = json.dumps(value, ensure_ascii=False, default=partial(_plain_member, files))
        else:
            text = "" if value is None else json.dumps(value)
        return _json_cell(valid_unicode(text), value.spelling if isinstance(value, SpelledFloat) else "", files)

    @cached_property
    def value(self) -> Any:
        return json.loads(self) if self else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _json_cell, (str(self), self.spelling, self.files or None)


def _json_cell(text: str, spelling: str, files: Mapping[str, bytes] | None) -> JsonCell:
    """Make a cell without parsing its text, since most passes over a column need only that."""
    cell = str.__new__(JsonCell, text)
    if spelling:
        cell.spelling = spelling
    if files:
        cell.files = files
    return cell


class FileCell(str):
    """The contents of a file inside a table, such as an image in a Parquet file. Its text only describes it."""

    content: bytes

    def __new__(cls, content: bytes) -> "FileCell":
        cell = super().__new__(cls, f"<a file of {len(content)} bytes>")
        cell.content = content
        return cell

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCell, (self.content,)


class ErrorCell(str):
    """A workbook's cell whose formula failed. Its text is the error, such as #N/A."""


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
    if isinstance(cell, FileCell):
        raise InputError("A column that is read as text holds binary data. Decode it, or choose another column.")
    if isinstance(cell, JsonCell):
        return cell.spelling or cell
    return cell.exact if isinstance(cell, TrimmedCell) else cell


def text_cell(text: str) -> str:
    return text if text == _cleaned(text) else TrimmedCell(valid_unicode(text))


def cell_of(value: Any) -> str:
    """Return the cell for a value from a file that has types, or from Python."""
    if isinstance(value, str):
        return text_cell(str(value))
    if isinstance(value, bytes):
        return FileCell(value)
    if value is None or isinstance(value, int | float | list | tuple | dict):
        try:
            return JsonCell(value)
        except (TypeError, ValueError) as error:  # a dict's key is no plain value, or a list holds itself
            raise InputError(f"The data holds {value!r:.60}, which cannot be read: {error}. Convert it.") from error
    return cell_of(_plain_value(value))


def _plain_value(value: Any) -> Any:
    """Return a value that JSON lacks, such as an array or a date, as one that it has."""
    if isinstance(value, date | time | timedelta | UUID | PurePath | np.datetime64):
        return str(value)
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, np.float32):
        return float(str(value))  # 0.1, and not 0.10000000149011612
    if hasattr(value, "getexif"):  # one of Pillow's images becomes a file that loses nothing
        file = io.BytesIO()
        value.save(file, "TIFF", compression="tiff_adobe_deflate", exif=value.getexif())
        return file.getvalue()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return value.tolist()
    raise InputError(
        f"The data holds a {type(value).__name__}, which Benday cannot read. Convert it to a text, a number, a list "
        "or a dict, or leave its column out."
    )


def _plain_member(files: dict[str, bytes], value: Any) -> Any:
    """Return a member of a list or an object as JSON can hold it. A file is added to `files`, and described."""
    if not isinstance(value, bytes):
        return _plain_value(value)
    name = f"<a file of {len(value)} bytes, {hashlib.sha256(value).hexdigest()[:16]}>"
    files[name] = value
    return name


@dataclass
class Table:
    """Named columns of text cells, with each row's place in its file for error messages."""

    name: str
    header: list[str]
    #: Only a spreadsheet has one. Its cells may spell lists, numbers and missing values as text.
    separator: str | None = None
    columns: list[Sequence[str]] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))  # on which each row begins
    unit: str = "line"  # what `lines` count: "row" where the data has no lines
    #: If several files were joined, the first row of each and its name.
    files: list[tuple[int, str]] = field(default_factory=list)
    #: The classes of a column in the order of their numbers, by its name, if the data declares them.
    class_names: dict[str, list[str]] = field(default_factory=dict)
    _storage: ScratchFile | None = None

    def __len__(self) -> int:
        return len(self.lines)

    def new_column(self, cells: Iterable[str] = ()) -> Column[str]:
        """Return a column that shares the table's storage. It is not added to the table."""
        self._storage = self._storage or ScratchFile()
        return Column(cells, self._storage)

    def filled(self, rows: Iterable[tuple[int, Sequence[str]]]) -> "Table":
        """Fill the table and return it. Each row comes with its line number, and has a cell for each column."""
        columns = [self.new_column() for _ in self.header]
        with activity(f"Reading {self.name}") as progress:
            for chunk in in_chunks(rows):
                self.lines.extend(line for line, _ in chunk)
                for column, cells in zip(columns, zip(*(cells for _, cells in chunk), strict=True), strict=True):
                    column.add_chunk(cells)
                progress.advance(len(chunk))
        self.columns = list(columns)
        return self

    def part(self, start: int, stop: int) -> "Table":
        """Return those rows as a small table in memory, which can be sent to another process."""
        files = [(first - start, name) for first, name in self.files]
        columns = [cells[start:stop] for cells in self.columns]
        return replace(self, columns=columns, lines=self.lines[start:stop], files=files, _storage=None)

    def without_rows(self, removed: Collection[int]) -> "Table":
        in_order = sorted(removed)
        files = [(first - bisect_left(in_order, first), name) for first, name in self.files]
        rows = enumerate(zip(self.lines, zip(*self.columns, strict=True), strict=True))
        table = replace(self, lines=array("I"), files=files, _storage=None)
        return table.filled(row for number, row in rows if number not in removed)

    def file_of(self, row: int) -> str:
        if not self.files:
            return self.name
        return self.files[bisect_right(self.files, row, key=itemgetter(0)) - 1][1]

    def place_of(self, row: int) -> str:
        """Return where a user finds the row, such as `line 3 of 'reviews.csv'`."""
        return f"{self.unit} {self.lines[row]} of {self.file_of(row)}"

    def find(self, wanted: ColumnSpec) -> int:
        places = wanted.places(self.header)
        if len(places) > 1:
            raise InputError(f"{self.name} has {len(places)} columns called {wanted.names[0]!r}. Rename all but one.")
        if not places:
            remedy = f"Name the right one with {wanted.option}" if wanted.option else "Add it"
            remedy += ", or add a header row" if self.separator else ""
            error = MissingColumnError(
                f"{self.name} has no column {wanted.names[0]!r}; its header is {self.header[:12]!r:.300}. {remedy}. "
                f"{suggest(wanted.names[0], self.header)}"
            )
            error.header = self.header
            raise error
        return places[0]

    def column(self, place: int, may_be_empty: bool = False) -> Sequence[str]:
        cells = self.columns[place]
        if not may_be_empty and not all(cells):
            problem = "is empty or -1, which marks no label" if self.header[place] in self.class_names else "is empty"
            raise self.fault(cells.index(""), place, f"{problem}. Fill it in or remove the row")
        return cells

    def texts(self, place: int, may_be_empty: bool = False) -> Sequence[str]:
        """Return a column as the model is to read it, with the white space that `column` trims."""
        return self.new_column(map(exact_text, self.column(place, may_be_empty)))

    def class_numbers(self, place: int) -> Sequence[str]:
        """Return a column with the numbers that the data gave its classes. Any other column is returned as it is."""
        numbers = {
            name.strip(): str(number) for number, name in enumerate(self.class_names.get(self.header[place], ()))
        }
        cells = self.column(place)
        return self.new_column(numbers.get(cell, cell) for cell in cells) if numbers else cells

    def fault(self, row: int, place: int, problem: str) -> InputError:
        return InputError(f"On {self.place_of(row)}, the column {self.header[place]!r} {problem}.")


def valid_unicode(text: str) -> str:
    """Replace any half of a character, which JSON can spell and a tokenizer cannot read."""
    return text.encode(errors="replace").decode()


def _cleaned(text: str) -> str:
    return valid_unicode(text.replace("\r\n", "\n").strip())
