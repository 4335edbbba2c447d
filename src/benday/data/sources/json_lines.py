"""JSON Lines files, and JSON files with one array of objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benday.base.errors import InputError
from benday.data.tables.decoding import lines_of, read_text
from benday.data.tables.formats import ReadOptions, TableFormat
from benday.data.tables.table import JsonCell, SpelledFloat, Table, text_cell

MOST_NESTING = 100
#: A JSON file has a cell for every key in every row. It is refused where nearly all of a great many would be empty.
MANY_CELLS, MOST_CELLS_PER_VALUE = 1_000_000, 100


class JsonLines(TableFormat):
    """Reads a table from a JSON object on each line, or from one array of objects."""

    suffixes = (".jsonl", ".ndjson", ".json")

    def read(self, path: Path, options: ReadOptions) -> Table:
        return json_table(read_text(path, options.encoding, options.notes), repr(str(path)), options.keeps_empty)


def _parse_float(spelling: str) -> float:
    if repr(number := float(spelling)) == spelling:
        return number
    spelled = SpelledFloat(number)
    spelled.spelling = spelling
    return spelled


def _items(text: str, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Yield the items of a JSON array, one at a time."""
    gap = re.compile(r"\s*(.?)\s*").match
    found, expected = gap(text), "["
    while found and found[1] == expected and not (expected == "[" and text.startswith("]", found.end())):
        item, end = decoder.raw_decode(text, found.end())
        yield item
        found, expected = gap(text, end), ","
    if found and text[found.start() :].strip(" \t\n[") != "]":
        raise json.JSONDecodeError("Expecting the end of the array", text, found.start(1))


def _objects(text: str, name: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any]]:
    """Yield each object with its line number. In a file with one array of objects, the items count as its lines."""
    line, content = 0, text
    try:
        if re.match(r"\s*\[", text):
            yield from enumerate(_items(text, decoder), 1)
            return
        for line, content in enumerate(lines_of(text), 1):
            if content.strip():
                yield line, decoder.decode(content)
    except (ValueError, RecursionError) as error:
        place = line or getattr(error, "lineno", 1)
        remedy = "Write an object on each line, or one array" if content.strip() == "{" else "Fix or remove it"
        raise InputError(f"Line {place} of {name} is not JSON: {content.strip()[:60]!r}. {remedy}.") from error


def _is_too_deep(value: Any) -> bool:
    """Return whether lists and objects nest so deeply that Python could not copy them."""
    level = [value]
    for _ in range(MOST_NESTING):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    return True


def json_table(text: str, name: str, keeps_empty: bool) -> Table:
    """Parse the text into a table. It is parsed twice, so that its objects never exist all at once."""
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
                raise InputError(f"Line {line} of {name} nests over {MOST_NESTING} lists or objects. Fix or remove it.")
            by_key = {key.strip().casefold(): value for key, value in record.items()}
            cells = [
                text_cell(value) if isinstance(value, str) else JsonCell(value) for value in map(by_key.get, names)
            ]
            if any(cells) or (keeps_empty and record):
                yield line, cells

    return Table(name, list(names.values())).filled(rows())
