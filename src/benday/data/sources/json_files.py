"""JSON files: an object on each line, one array of objects, or one object that holds the rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from benday.base.errors import InputError
from benday.data.tables.decoding import TextFile, format_suffix
from benday.data.tables.formats import ReadOptions, TableFormat
from benday.data.tables.records import RepeatedKeys, records_in_columns, table_of_records
from benday.data.tables.table import ColumnSpec, SpelledFloat, Table

MOST_NESTING = 100
NOT_SPACE = re.compile(r"\S")


class Json(TableFormat):
    """Reads a table from JSON Lines or JSON. Only a single object has to fit in memory."""

    suffixes = (".jsonl", ".ndjson", ".json")

    def read(self, path: Path, options: ReadOptions) -> Table:
        return json_table(TextFile(path, options.encoding, options.notes), options)


def json_table(file: TextFile, options: ReadOptions) -> Table:
    stream = _JsonStream(file)
    if stream.next_character() == "[":
        return table_of_records(file.name, enumerate(stream.items(), 1), options.keeps_empty)
    values = stream.values()
    first = list(islice(values, 2))
    if len(first) == 1 and type(first[0][1]) is dict and format_suffix(file.path) not in (".jsonl", ".ndjson"):
        records = _records_in_object(file.name, first[0][1], options)
        return table_of_records(file.name, enumerate(records, 1), options.keeps_empty)
    return table_of_records(file.name, chain(first, values), options.keeps_empty, unit="line")


def _parse_float(spelling: str) -> float:
    if repr(number := float(spelling)) == spelling:
        return number
    spelled = SpelledFloat(number)
    spelled.spelling = spelling
    return spelled


def _parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    return found if len(found) == len(pairs) else RepeatedKeys(found)


class _JsonStream:
    """Parses one value after another, and holds only the text of the present one."""

    def __init__(self, file: TextFile) -> None:
        self._name, self._blocks = file.name, file.blocks()
        self._decoder = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_parse_object)
        self._text, self._position, self._line = "", 0, 1

    def _read_more(self) -> bool:
        """At least double the text that is not yet parsed. Return false at the end of the file."""
        pieces, added = [self._text[self._position :]], 0
        while added <= len(pieces[0]) and (block := next(self._blocks, None)) is not None:
            pieces.append(block)
            added += len(block)
        self._text, self._position = "".join(pieces), 0
        return added > 0

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def next_character(self) -> str:
        """Skip white space, and return the character after it, or "" at the end of the file."""
        while not (found := NOT_SPACE.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _not_json(self, cause: str) -> InputError:
        shown = self._text[self._position : self._position + 60].partition("\n")[0]
        return InputError(f"Line {self._line} of {self._name} is not JSON: {shown!r}. {cause}. Fix or remove it.")

    def _value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                may_be_cut_short = self._text.find("\n", error.pos) < 0
                fault_line = self._line + self._text.count("\n", self._position, error.pos)
                if not (may_be_cut_short and self._read_more()):
                    raise self._not_json(f"{error.msg.removesuffix(' at')} on line {fault_line}") from error
            except (ValueError, RecursionError) as error:
                raise self._not_json("It nests too deeply, or has too long a number") from error
        openings = self._text.count("[", self._position, end) + self._text.count("{", self._position, end)
        if openings > MOST_NESTING and _is_too_deep(value):
            raise InputError(
                f"Line {self._line} of {self._name} nests over {MOST_NESTING} lists or objects. Fix or remove it."
            )
        self._move_to(end)
        return value

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yield each value of the file, with the line on which it starts."""
        while self.next_character():
            yield self._line, self._value()

    def items(self) -> Iterator[Any]:
        """Yield the items of the array that is the whole file."""
        self._move_to(self._position + 1)
        is_at_end = self.next_character() == "]"
        while not is_at_end:
            yield self._value()
            is_at_end = self.next_character() != ","
            if not is_at_end:
                self._move_to(self._position + 1)
        if self.next_character() != "]":
            raise self._not_json("A comma or the end of the array is missing")
        self._move_to(self._position + 1)
        if self.next_character():
            raise self._not_json("It follows the end of the array, and the file must be one array or lines of objects")


def _is_too_deep(value: Any) -> bool:
    """Return whether lists and objects nest so deeply that Python could not copy them."""
    level = [value]
    for _ in range(MOST_NESTING):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return False
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    return True


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _is_conversation(value: Any) -> bool:
    return _is_list_of_objects(value) and all({"role", "from"} & set(map(str.casefold, item)) for item in value)


def _is_one_row(content: dict[str, Any], wanted: Sequence[ColumnSpec]) -> bool:
    """Return whether the object's lists are the cells of one example, and not columns."""
    keys = list(content)
    for column in wanted:
        for place in column.places(keys):
            value = content[keys[place]]
            is_list_of_lists = isinstance(value, list) and any(isinstance(item, list) for item in value)
            if not isinstance(value, list | dict) or _is_conversation(value):
                return True
            if column.holds_lists and isinstance(value, list) and not is_list_of_lists:
                return True
    return False


def _squad_records(name: str, articles: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a row for each question in SQuAD's articles and paragraphs."""
    try:
        for article in articles:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    yield {**question, "context": paragraph["context"]}
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{name} begins as SQuAD's JSON does, but not every article has paragraphs, each with a context and a "
            "list of qas. Fix it."
        ) from error


def _records_in_object(name: str, content: dict[str, Any], options: ReadOptions) -> Iterable[Any]:
    """Return the rows of a file that is one object: its columns, its one list of rows, or the object itself."""
    values = list(content.values())
    if _is_one_row(content, options.wanted) or not values:
        return [content]
    is_for_questions = any("question" in column.names for column in options.wanted)
    if is_for_questions and _is_list_of_objects(content.get("data")) and "paragraphs" in content["data"][0]:
        return _squad_records(name, content["data"])
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):  # pandas' orient="split"
        if any(not isinstance(row, list) or len(row) != len(content["columns"]) for row in content["data"]):
            raise InputError(f"The rows of {name} do not each have a value for every one of its columns. Fix them.")
        return (dict(zip(map(str, content["columns"]), row, strict=True)) for row in content["data"])

    has_wanted_key = any(column.places(list(content)) for column in options.wanted)
    if all(isinstance(value, dict) for value in values):
        has_row_numbers = all(key.isdecimal() for value in values for key in value)
        if has_row_numbers or (has_wanted_key and len(values) > 1):  # pandas' default, a dict of rows for each column
            index = dict.fromkeys(key for value in values for key in value)
            return ({column: cells.get(row) for column, cells in content.items()} for row in index)
        return values if len(values) > 1 else [content]  # the keys are the rows' ids

    lists = [key for key, value in content.items() if _is_list_of_objects(value)]
    if lists and not has_wanted_key:
        if len(lists) > 1:
            raise InputError(f"{name} has several lists of rows: {lists!r:.200}. Save each in a file of its own.")
        if others := [key for key in content if key not in lists]:
            options.notes.append(f"The rows of {name} are those under {lists[0]!r}. Left out {others!r:.200}.")
        return list(content[lists[0]])
    if all(isinstance(value, list) for value in values):
        return records_in_columns(name, content)
    return [content]
