"""Questions with their answers, as spans of a context."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from benday.data.tables.table import JsonCell, Table, exact_text

TRUE = ("true", "1", "yes")


class Question(NamedTuple):
    """What scoring a question takes, beside its tokens."""

    context: str
    answers: tuple[str, ...] = ()  # all that count as right. It has none if the context does not answer it
    start: int = 0  # of the first answer, which is the one to learn


class AnswerColumns(NamedTuple):
    """The places of the columns that say what the answers are."""

    answers: int
    starts: int | None
    is_impossible: int | None


def _value_in(cell: str, context: str) -> Any:
    """Return a cell's list or object, which a spreadsheet can hold only as text, or else its text."""
    if isinstance(cell, JsonCell) and isinstance(cell.value, list | dict):
        return cell.value
    if cell.startswith(("[", "{")) and cell not in context:
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            return str(cell)
    return exact_text(cell) if cell else []


def _given_answers(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each answer's text and start, from any of the forms that SQuAD's files and `datasets` have."""
    if isinstance(value, list):
        for item in value:
            yield from _given_answers(item)
    elif isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value.get("answer_start")
        for number, text in enumerate(value["text"]):
            yield text, starts[number] if isinstance(starts, list) and number < len(starts) else None
    elif isinstance(value, dict):
        yield value.get("text"), value.get("answer_start")
    else:
        yield value, None


def _position_in(start: object) -> int | None:
    try:
        position = int(float(str(start)))
    except (ValueError, OverflowError):
        return None
    return position if position >= 0 else None


def question_in(table: Table, row: int, context: str, columns: AnswerColumns) -> tuple[Question, bool]:
    """Return a row's question, and whether the place of its answer had to be guessed."""
    answers, starts, is_impossible = ("" if place is None else table.columns[place][row] for place in columns)
    given = list(_given_answers(_value_in(answers, context)))
    if not all(type(text) in (str, int, float) for text, _ in given):
        raise table.fault(row, columns.answers, "has an answer without a text. Give each a `text`")
    given = [(str(text), start) for text, start in given if str(text).strip()]
    if given and is_impossible.casefold() in TRUE:
        raise table.fault(row, columns.answers, "has an answer, though the row is marked as impossible. Drop one")
    if not given:
        return Question(context), False

    text, start = given[0]
    said = _position_in(starts if start is None else start)
    said = None if said is None else said + len(text) - len(text.lstrip())
    pattern = re.escape(text.strip())
    places = [found.start() for found in re.finditer(f"(?={pattern})", context)]
    if not places:
        raise table.fault(
            row, columns.answers, f"has {text!r:.100}, which is not in the context. Copy the answer from there exactly"
        )
    if said not in places:  # a whole word is a better guess than a part of one
        places = [found.start() for found in re.finditer(rf"(?<!\w){pattern}(?!\w)", context)] or places
    nearest = min(places, key=lambda place: abs(place - (said or 0)))
    is_guessed = nearest != said and (said is not None or len(places) > 1)
    return Question(context, tuple(text.strip() for text, _ in given), nearest), is_guessed
