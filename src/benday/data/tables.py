"""CSV, TSV and JSON Lines files, as named columns of text."""

import csv
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from benday.base.errors import InputError, suggest
from benday.data.columns import CELLS_PER_CHUNK, Column
from benday.data.decoding import read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
#: A separator and a way of quoting. Many TSV files are written with no quoting, and their quotes are text.
DIALECTS = [*((each, csv.QUOTE_MINIMAL) for each in ",\t;|"), ("\t", csv.QUOTE_NONE)]
MOST_TITLE_ROWS = 30
MOST_NESTING = 100
#: A JSON file has a cell for every key in every row. It is refused where nearly all of a great many would be empty.
MANY_CELLS, MOST_CELLS_PER_VALUE = 1_000_000, 100
QUOTING = " Put each cell that holds a separator or a quote in double quotes."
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


class SpelledFloat(float):
    """A JSON number that Python would write in another way, such as 1.50. It keeps the file's text for the model."""

    spelling: str


def _parse_float(spelling: str) -> float:
    if repr(number := float(spelling)) == spelling:
        return number
    spelled = SpelledFloat(number)
    spelled.spelling = spelling
    return spelled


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


def _text_cell(text: str) -> str:
    return text if text == _cleaned(text) else TrimmedCell(valid_unicode(text))


def _separated_cell(text: str) -> str:
    """Spaces around a CSV file's cell are taken for layout, unless it has several lines, as code has."""
    trimmed = text.strip()
    return _text_cell(text) if "\n" in trimmed else trimmed


@dataclass
class Table:
    name: str
    header: list[str]
    separator: str | None = None
    columns: list[Column] = field(default_factory=list)
    lines: "array[int]" = field(default_factory=lambda: array("I"))  # on which each row begins

    def __len__(self) -> int:
        return len(self.lines)

    def filled(self, rows: Iterator[tuple[int, list[str]]]) -> "Table":
        """Each with its line, and a cell for each column."""
        self.columns = [Column() for _ in self.header]
        while chunk := list(islice(rows, CELLS_PER_CHUNK)):
            self.lines.extend(line for line, _ in chunk)
            for column, cells in zip(self.columns, zip(*(cells for _, cells in chunk), strict=True), strict=True):
                column.extend(cells)
        return self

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


def read_table(
    path: Path, wanted: Sequence[Wanted], encoding: str | None, notes: list[str], keeps_empty: bool = False
) -> Table:
    """The `wanted` columns tell the header from any title above it, and the separator from mere punctuation.

    If it `keeps_empty`, a row that spells out its empty value, as in `""` or `{"text": null}`, counts.
    """
    text, name = read_text(path, encoding, notes), repr(str(path))
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        table = _read_json(text, name, keeps_empty)
    else:
        table = _read_separated(text, name, wanted, keeps_empty)
    if not table:
        raise InputError(f"{name} has no rows of data. Give it a header and a row for each example.")
    return table


def starts_as_table(path: Path, wanted: Wanted, encoding: str | None) -> bool:
    """Whether its first line has that column beside another, or as a key. Spreadsheets save tables as .txt too."""
    line = next(filter(str.strip, _lines(read_text(path, encoding, []))), "").strip()
    cells = re.findall(r'"([^"]*)"\s*:', line) if line.startswith("{") else re.split(r'"?[,\t;|]"?', line.strip('"'))
    return cells != [line.strip('"')] and any(each.casefold() in map(str.casefold, wanted.names) for each in cells)


def _lines(text: str) -> Iterator[str]:
    """One at a time. `io.StringIO` would hold a copy, at four bytes a character."""
    return (each[0] for each in re.finditer(r".+\n?|\n", text))


def _records(text: str, separator: str, quoting: Any, keeps_empty: bool) -> Iterator[tuple[int, list[str] | None]]:
    """The rows that are not blank, each with its line. A row with broken quotes is None, and the last."""
    lines = (last := each for each in _lines(text))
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
    """The file in one dialect."""

    def __init__(
        self, text: str, name: str, wanted: Sequence[Wanted], keeps_empty: bool, separator: str, quoting: Any
    ) -> None:
        def merit(cells: list[str] | None) -> tuple[int, int]:
            found = sum(bool(each.places(cells or ())) for each in wanted)
            return found, 0 if wanted and found == len(wanted) else _width(cells)

        self._records, self._quoting = partial(_records, text, separator, quoting, keeps_empty), quoting
        first = [cells for _, cells in islice(self._records(), MOST_TITLE_ROWS)] or [None]
        start = max(range(len(first)), key=lambda i: merit(first[i]))
        self._header = first[start] or []
        self._start = start + (self._header != [])
        self.table = Table(name, self._header[: _width(self._header)], separator)
        self.fit = merit(self._header)[0], len(self.table.header)
        self.problem: str | None = None
        self._is_doubtful, self._keeps_empty = False, keeps_empty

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
                self._is_doubtful |= len(cells or ()) < width
            elif self.table.separator == "\t":  # two stray quotes would join the rows between them into one cell
                self._is_doubtful |= any("\t" in cell and "\n" in cell for cell in cells or ())

    def read(self) -> tuple[bool, bool]:
        """Fills its table, and says how well that went."""
        self.table.filled(self._rows())
        return not self.problem, not self._is_doubtful


def _likeliest_header(text: str) -> list[str]:
    """For a file with none of the wanted columns: the first row of the width that most rows have in one dialect."""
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


def _read_separated(text: str, name: str, wanted: Sequence[Wanted], keeps_empty: bool) -> Table:
    in_dialect = partial(_Reading, text, name, wanted, keeps_empty)
    readings, best_fit = starmap(in_dialect, DIALECTS), max(each.fit for each in starmap(in_dialect, DIALECTS))
    if wanted and not best_fit[0] and (header := _likeliest_header(text)):
        Table(name, header).find(wanted[0])
    reading = max((each for each in readings if each.fit == best_fit), key=_Reading.read)
    for each in wanted if reading.table.header else ():
        reading.table.find(each)
    if reading.problem:
        raise InputError(reading.problem)
    return reading.table


def _items(text: str, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Those of a JSON array, one at a time."""
    gap = re.compile(r"\s*(.?)\s*").match
    found, expected = gap(text), "["
    while found and found[1] == expected and not (expected == "[" and text.startswith("]", found.end())):
        item, end = decoder.raw_decode(text, found.end())
        yield item
        found, expected = gap(text, end), ","
    if found and text[found.start() :].strip(" \t\n[") != "]":
        raise json.JSONDecodeError("Expecting the end of the array", text, found.start(1))


def _objects(text: str, name: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """An object on each line, or one array of objects, whose items then count as its lines."""
    line, content = 0, text
    try:
        if re.match(r"\s*\[", text):
            yield from enumerate(_items(text, decoder), 1)
            return
        for line, content in enumerate(_lines(text), 1):
            if content.strip():
                yield line, decoder.decode(content)
    except (ValueError, RecursionError) as error:
        place = line or getattr(error, "lineno", 1)
        remedy = "Write an object on each line, or one array" if content.strip() == "{" else "Mend or remove it"
        raise InputError(f"Line {place} of {name} is not JSON: {content.strip()[:60]!r}. {remedy}.") from error


def _is_too_deep(value: Any) -> bool:
    """Whether lists and objects nest so deeply that Python could not copy them."""
    level = [value]
    for _ in range(MOST_NESTING):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    return True


def _read_json(text: str, name: str, keeps_empty: bool) -> Table:
    """It is parsed twice, so that its objects never exist all at once."""
    names: dict[str, str] = {}
    row_count = value_count = 0
    for line, pairs in _objects(text, name, json.JSONDecoder(object_pairs_hook=tuple)):  # a dict would hide a repeat
        if not isinstance(pairs, tuple) or len({key.strip().casefold() for key, _ in pairs}) < len(pairs):
            raise InputError(f"Line {line} of {name} is not an object with distinct keys. Write one for each example.")
        names |= {key.strip().casefold(): key.strip() for key, _ in pairs if key.strip().casefold() not in names}
        row_count, value_count = row_count + 1, value_count + len(pairs)
    if row_count * len(names) > max(MANY_CELLS, MOST_CELLS_PER_VALUE * value_count):
        raise InputError(f"The rows of {name} have {len(names):,} different keys. Give every row the same keys.")

    def rows() -> Iterator[tuple[int, list[str]]]:
        for line, record in _objects(text, name, json.JSONDecoder(parse_float=_parse_float)):
            if _is_too_deep(record):
                raise InputError(
                    f"Line {line} of {name} nests over {MOST_NESTING} lists or objects. Mend or remove it."
                )
            by_key = {key.strip().casefold(): value for key, value in record.items()}
            cells = [
                _text_cell(value) if isinstance(value, str) else JsonCell(value) for value in map(by_key.get, names)
            ]
            if any(cells) or (keeps_empty and record):
                yield line, cells

    return Table(name, list(names.values())).filled(rows())


def valid_unicode(text: str) -> str:
    """Replace any half of a character, which JSON can spell and a tokenizer cannot read."""
    return text.encode(errors="replace").decode()


def _cleaned(text: str) -> str:
    return valid_unicode(text.replace("\r\n", "\n").strip())
