"""CSV, TSV and JSON Lines files, as named columns of text."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benday.base.errors import InputError, suggest
from benday.data.decoding import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
#: A separator and a way of quoting. Many TSV files are written with no quoting, and their quotes are text.
DIALECTS = [*((each, csv.QUOTE_MINIMAL) for each in ",\t;|"), ("\t", csv.QUOTE_NONE)]
MOST_TITLE_ROWS = 30
csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class Wanted:
    """A column: the names that it may have, in any letter case, and the option that chooses another."""

    names: tuple[str, ...]
    option: str = ""

    def places(self, header: Sequence[str]) -> list[int]:
        """Exact spellings win over other letter cases, and earlier names over later ones."""
        for name in self.names:
            exact = [i for i, each in enumerate(header) if each == name]
            loose = [i for i, each in enumerate(header) if each.casefold() == name.strip().casefold()]
            if loose:
                return exact if exact and len(self.names) == 1 else loose
        return []


class JsonCell(str):
    """The text of a JSON value. It keeps the value, so that predictions in JSON can repeat it with its type."""

    value: Any

    def __new__(cls, value: Any) -> "JsonCell":
        cell = super().__new__(cls, "" if value is None else _cleaned(json.dumps(value, ensure_ascii=False)))
        cell.value = value
        return cell

    def __getnewargs__(self) -> tuple[Any]:
        return (self.value,)


@dataclass
class Table:
    name: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # on which each row begins

    def find(self, wanted: Wanted) -> int:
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

    def column(self, place: int, may_be_empty: bool = False) -> list[str]:
        cells = [row[place] for row in self.rows]
        if not may_be_empty and not all(cells):
            raise self.fault(cells.index(""), place, "is empty. Fill it in or remove the row")
        return cells

    def fault(self, row: int, place: int, problem: str) -> InputError:
        return InputError(f"On line {self.lines[row]} of {self.name}, the column {self.header[place]!r} {problem}.")


def read_table(path: Path, wanted: Sequence[Wanted], encoding: str | None, notes: list[str]) -> Table:
    """The `wanted` columns tell the header from any title above it, and the separator from mere punctuation."""
    text, name = read_text(path, encoding, notes), repr(str(path))
    table = _read_json(text, name) if path.suffix.lower() in JSON_SUFFIXES else _read_separated(text, name, wanted)
    if not table.rows:
        raise InputError(f"{name} has no rows of data. Give it a header and a row for each example.")
    return table


def _records(text: str, separator: str, quoting: Any) -> Iterator[tuple[int, list[str] | None]]:
    """The rows that are not blank, each with its line. A row with broken quotes is None, and the last."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error:
        yield line, None


def _width(cells: list[str] | None) -> int:
    return max((place + 1 for place, cell in enumerate(cells or ()) if cell), default=0)


def _read_separated(text: str, name: str, wanted: Sequence[Wanted]) -> Table:
    def merit(cells: list[str] | None) -> tuple[int, int]:
        found = sum(bool(each.places(cells or ())) for each in wanted)
        return found, 0 if wanted and found == len(wanted) else _width(cells)

    readings = []
    for separator, quoting in DIALECTS:
        records = list(_records(text, separator, quoting))
        start = max(range(min(len(records), MOST_TITLE_ROWS)), key=lambda i: merit(records[i][1]), default=None)
        if start is None:
            return Table(name, [])
        header, problem = records[start][1] or [], None
        table = Table(name, header[: _width(header)])
        for line, cells in records[start + (header != []) :]:
            if cells is None:
                problem = f"The row on line {line} of {name} has a quote that is not closed, or not doubled."
            elif _width(cells) > len(table.header):
                problem = (
                    problem or f"Line {line} of {name} has {_width(cells)} cells, and its header {len(table.header)}."
                )
            elif [each.casefold() for each in cells] != [
                each.casefold() for each in header
            ]:  # as where files were joined
                table.rows.append((cells + [""] * len(table.header))[: len(table.header)])
                table.lines.append(line)
        if quoting == csv.QUOTE_NONE:  # a quoted cell of several lines would fall apart into short rows
            is_doubtful = any(len(cells or ()) < len(table.header) for _, cells in records[start:])
        else:  # two stray quotes would join the rows between them into one cell
            is_doubtful = separator == "\t" and any("\t" in cell and "\n" in cell for row in table.rows for cell in row)
        readings.append(((merit(header)[0], len(table.header), not problem, not is_doubtful), table, problem))
    _, table, problem = max(readings, key=lambda reading: reading[0])
    for each in wanted if table.header else ():
        table.find(each)
    if problem:
        raise InputError(f"{problem} Put each cell that holds a separator or a quote in double quotes.")
    return table


def _read_json(text: str, name: str) -> Table:
    """An object on each line, or one array of objects, whose items then count as its lines."""
    is_array = text.lstrip().startswith("[")
    records: list[tuple[int, Any]] = []
    for line, content in [(0, text)] if is_array else enumerate(text.split("\n"), 1):
        try:
            if content.strip():
                record = json.loads(content)
                records += enumerate(record, 1) if is_array else [(line, record)]
        except (ValueError, RecursionError) as error:
            place = line or getattr(error, "lineno", 1)
            raise InputError(
                f"Line {place} of {name} is not JSON: {content.strip()[:60]!r}. Mend or remove it."
            ) from error
    names: dict[str, str] = {}
    for line, record in records:
        if not isinstance(record, dict) or len({key.strip().casefold() for key in record}) < len(record):
            raise InputError(f"Line {line} of {name} is not an object with distinct keys. Write one for each example.")
        names |= {key.strip().casefold(): key.strip() for key in record if key.strip().casefold() not in names}
    table = Table(name, list(names.values()))
    for line, record in records:
        values = {key.strip().casefold(): value for key, value in record.items()}
        if any(
            cells := [_cleaned(each) if isinstance(each, str) else JsonCell(each) for each in map(values.get, names)]
        ):
            table.rows.append(cells)
            table.lines.append(line)
    return table


def _cleaned(text: str) -> str:
    return text.replace("\r\n", "\n").strip().encode(errors="replace").decode()  # JSON can spell half a character
