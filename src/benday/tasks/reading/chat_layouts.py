"""Recognizes the layout of a table of conversations, such as Alpaca's or ShareGPT's, by its columns."""

import re
from collections.abc import Sequence

from benday.base.errors import InputError
from benday.base.options import command_with, option
from benday.data.chat.conversations import TOOLS_KEYS
from benday.data.chat.layout import ANSWERS, MESSAGES, PROMPTS, ChatLayout, is_blank
from benday.data.chat.template_arguments import ARGUMENTS
from benday.data.tables.cells import INDEX_COLUMNS, is_number
from benday.data.tables.table import ColumnSpec, MissingColumnError, Table
from benday.data.tables.text_columns import looks_like_messages
from benday.tasks.reading.reader import Reader

#: A column that follows the prompt, as Alpaca's and Dolly's do, and the prompts that it may follow.
INPUTS, TAKE_INPUT = ("input", "context"), ("instruction", "question", "query")
#: Special tokens at the end of a rendered example, such as </s>.
CLOSING_TOKENS = re.compile(r"(<[^<>\s]+>\s*){1,3}$")


def is_filled(table: Table, place: int) -> bool:
    return not all(map(is_blank, table.columns[place]))


def _name(table: Table, place: int) -> str:
    return table.header[place].casefold()


def columns_named(table: Table, names: Sequence[str]) -> list[int]:
    """Return the columns that have these names, in their order. Beside others, one that is empty is left out."""
    specs = (ColumnSpec((name,)) for name in names)
    places = [table.find(spec) for spec in specs if spec.places(table.header)]
    return [place for place in places if is_filled(table, place)] or places[:1]


def _distinct(table: Table, places: list[int]) -> list[int]:
    """Leave out the columns that repeat the first."""
    return places[:1] + [
        place
        for place in places[1:]
        if any(cell != first for cell, first in zip(table.columns[place], table.columns[places[0]], strict=True))
    ]


def _ends_with_answers(table: Table, place: int, answer: int) -> bool:
    """Return whether a column holds each example as it is rendered, with its answer at the end."""
    texts = (CLOSING_TOKENS.sub("", cell).rstrip() for cell in table.columns[place])
    pairs = zip(texts, table.columns[answer], strict=True)
    return all(own and text != own and text.endswith(own) for text, own in pairs)


def _repeats(table: Table, place: int, other: int) -> bool:
    """Return whether a column has the text of another inside its own, in some row."""
    return any(own and own in text for text, own in zip(table.columns[place], table.columns[other], strict=True))


def _prompt_candidates(table: Table, answers: list[int]) -> list[int]:
    """Return the columns whose names suggest prompts, without those that hold the rendered example."""
    places = [
        place for place in columns_named(table, PROMPTS) or columns_named(table, ("input",)) if place not in answers
    ]
    places = _distinct(table, places)
    for place in list(places):
        name, others = _name(table, place), [other for other in places if other != place]
        is_rendered = name in ("prompt", "text") and any(_ends_with_answers(table, place, answer) for answer in answers)
        if name == "text" and is_rendered and not others:
            raise InputError(
                f"The column {table.header[place]!r} of {table.name} ends with each row's answer. Name the column of "
                f"prompts with {option('text')}, or learn the whole texts with {option('task', 'lm')}."
            )
        if others and (is_rendered or (name == "text" and _repeats(table, place, others[0]))):
            places.remove(place)
    return places


def _text_columns(table: Table) -> list[int]:
    """Return the columns that might be meant where no name fits, going by their first cells."""
    return [
        place
        for place, cells in enumerate(table.columns)
        if _name(table, place) not in (*INDEX_COLUMNS, "system", "system_prompt") and not is_number(cells[0])
    ]


def _unclear_columns(table: Table, prompts: list[int], answers: list[int] | None) -> InputError:
    """Return an error that lists the columns, and shows a command that names the likeliest. Prompts need no answers."""
    problems, choices = [], {}
    others = [place for place in _text_columns(table) if place not in (*prompts, *(answers or ()))]
    for subject, flag, places in (("prompts", "text", prompts), ("answers", "label", answers)):
        if places is None or len(places) == 1:
            continue
        if places:
            problems.append(f"the {subject} may be in {' or '.join(repr(table.header[place]) for place in places)}")
        else:
            problems.append(f"none has a usual name for the {subject}")
        if places or others:
            choices[flag] = table.header[places[0] if places else others.pop(0)]
        else:
            return MissingColumnError(
                f"{table.name} has the columns {table.header!r:.300}, and no column {ANSWERS[0]!r} or other that "
                f"could hold the {subject}. Give each row 'messages', or a 'prompt' and a 'completion'."
            )
    advice = ""
    if {"instruction", "text"} <= {_name(table, place) for place in prompts}:
        advice = " To read both an instruction and a text, rename the text's column to 'input'."
    if not prompts and answers == []:
        problems = ["none has a usual name for prompts or answers"]
    return InputError(
        f"{table.name} has the columns {table.header!r:.300}, and {', and '.join(problems)}.{advice} Name the prompts "
        f"with {option('text')} and the answers with {option('label')}, as in:\n  {command_with(**choices)}"
    )


def _answer_columns(reader: Reader, table: Table, with_labels: bool) -> list[int]:
    """Return the columns that may hold the answers."""
    if reader.labels_named and with_labels:
        return [table.find(ColumnSpec(tuple(reader.labels_named), option("label")))]
    named_as_prompts = ColumnSpec(tuple(reader.texts_named)).places(table.header)
    return _distinct(table, [place for place in columns_named(table, ANSWERS) if place not in named_as_prompts])


def _prompt_columns(reader: Reader, table: Table, answers: list[int]) -> list[int]:
    """Return the columns that may hold the prompts or whole conversations, by their names or else their cells."""
    if reader.texts_named:
        return [table.find(ColumnSpec(tuple(reader.texts_named), option("text")))]
    if by_name := columns_named(table, MESSAGES)[:1] or _prompt_candidates(table, answers):
        return by_name
    return [
        place for place, cells in enumerate(table.columns) if place not in answers and looks_like_messages(cells[0])
    ]


def _holds_conversations(table: Table, place: int, answers: list[int]) -> bool:
    name = _name(table, place)
    return name in MESSAGES or (name not in PROMPTS and not answers and looks_like_messages(table.columns[place][0]))


def _main_columns(reader: Reader, table: Table, with_labels: bool) -> ChatLayout:
    """Find the column of whole conversations, or those of prompts and of answers."""
    answers = _answer_columns(reader, table, with_labels)
    prompts = _prompt_columns(reader, table, answers)
    if len(prompts) == 1 and not reader.labels_named and _holds_conversations(table, prompts[0], answers):
        return ChatLayout(prompts[0], is_whole=True)

    # Files with a prompt and a completion often keep the columns from which those were made.
    has_prompt = bool(prompts) and _name(table, prompts[0]) == "prompt"
    has_completion = bool(answers) and _name(table, answers[0]) == "completion"
    if has_prompt and (has_completion or reader.labels_named or not with_labels):
        prompts, answers = prompts[:1], answers[:1]
    if len(prompts) != 1 or (with_labels and len(answers) != 1):
        raise _unclear_columns(table, prompts, answers if with_labels else None)
    return ChatLayout(prompts[0], answer=answers[0] if with_labels else None)


def find_layout(reader: Reader, table: Table, with_labels: bool) -> ChatLayout:
    """Return which column holds what, or raise an error that says how to name them."""
    return with_further_columns(table, _main_columns(reader, table, with_labels))


def with_further_columns(table: Table, layout: ChatLayout) -> ChatLayout:
    """Fill in the columns beside the prompts and the answers, such as those of tools, and return the layout."""
    layout.is_csv = table.separator is not None

    def further(*names: str) -> int | None:
        return next((place for place in columns_named(table, names) if place not in layout.places), None)

    layout.system = further("system", "system_prompt")
    layout.tools = further(*TOOLS_KEYS)
    layout.arguments = further(ARGUMENTS)
    if not layout.is_whole:
        layout.history = further("history")
    if _name(table, layout.prompt) in TAKE_INPUT:
        layout.input = further(*INPUTS)
    return layout
