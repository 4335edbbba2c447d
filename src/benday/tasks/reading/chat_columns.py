"""Finds the columns of a table that make up a conversation."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from benday.base.errors import InputError
from benday.base.options import command_with, option
from benday.data.chat.conversations import TOOLS_KEYS
from benday.data.chat.layout import CellError, ChatLayout, is_blank
from benday.data.chat.template import ASSISTANT
from benday.data.chat.template_arguments import ARGUMENTS
from benday.data.chat.verdicts import without_rejected_rows
from benday.data.finding.source import DataSource
from benday.data.labels.classes import MAYBE_MISSING
from benday.data.tables.cells import INDEX_COLUMNS, is_number
from benday.data.tables.table import ColumnSpec, MissingColumnError, Table
from benday.data.tables.text_columns import looks_like_messages, require_no_missing_text
from benday.tasks.reading.reader import Reader

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "text")
ANSWERS = ("completion", "response", "answer", "output", "solution")
#: A column that follows the prompt, as Alpaca's and Dolly's do, and the prompts that it may follow.
INPUTS, TAKE_INPUT = ("input", "context"), ("instruction", "question", "query")
#: An answer depends on what these columns hold, so it would be wrong to learn it without them.
UNREAD_CONTEXT = (*TOOLS_KEYS, *INPUTS, "documents", "history", "image", "images", "audio", "video")
#: Special tokens at the end of a rendered example, such as </s>.
CLOSING_TOKENS = re.compile(r"(<[^<>\s]+>\s*){1,3}$")


@dataclass
class ChatColumns:
    """A table, and the layout of its conversations."""

    table: Table
    layout: ChatLayout

    def cells(self, row: int) -> dict[int, str]:
        return {place: self.table.columns[place][row] for place in self.layout.places}

    @contextmanager
    def naming_row(self, row: int) -> Iterator[None]:
        """Add the row's place in the file to an error from the block."""
        try:
            yield
        except CellError as error:
            raise self.table.fault(row, error.place, str(error)) from error
        except InputError as error:
            raise InputError(f"On {self.table.place_of(row)}: {error}") from error

    def has_tools_column(self) -> bool:
        return self.layout.tools is not None and _is_filled(self.table, self.layout.tools)

    def has_turns(self) -> bool:
        """Return whether any row has tools or a list of messages, which only a chat template can lay out."""
        layout = self.layout
        if self.has_tools_column() or (layout.history is not None and _is_filled(self.table, layout.history)):
            return True
        for row in range(len(self.table)):
            with self.naming_row(row):
                cells = self.cells(row)
                if any(isinstance(layout.value(cells[place], place), list) for place in layout.text_places):
                    return True
        return False


def _is_filled(table: Table, place: int) -> bool:
    return not all(map(is_blank, table.columns[place]))


def _name(table: Table, place: int) -> str:
    return table.header[place].casefold()


def _named(table: Table, names: Sequence[str]) -> list[int]:
    """Return the columns that have these names, in their order. Beside others, one that is empty is left out."""
    specs = (ColumnSpec((name,)) for name in names)
    places = [table.find(spec) for spec in specs if spec.places(table.header)]
    return [place for place in places if _is_filled(table, place)] or places[:1]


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
    places = [place for place in _named(table, PROMPTS) or _named(table, ("input",)) if place not in answers]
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
            return InputError(
                f"{table.name} has the columns {table.header!r:.300}, and no column {ANSWERS[0]!r} or other that "
                f"could hold the {subject}. Give each row 'messages', or a 'prompt' and a 'completion'."
            )
    advice = ""
    if {"instruction", "text"} <= {_name(table, place) for place in prompts}:
        advice = " To read both an instruction and a text, rename the text's column to 'input'."
    return InputError(
        f"{table.name} has the columns {table.header!r:.300}, and {', and '.join(problems)}.{advice} Name the prompts "
        f"with {option('text')} and the answers with {option('label')}, as in:\n  {command_with(**choices)}"
    )


def _main_columns(reader: Reader, table: Table, with_labels: bool) -> ChatLayout:
    """Find the column of whole conversations, or those of prompts and of answers."""
    if reader.labels_named and with_labels:
        answers = [table.find(ColumnSpec(tuple(reader.labels_named), option("label")))]
    else:
        answers = _distinct(table, _named(table, ANSWERS))
    if reader.texts_named:
        prompts = [table.find(ColumnSpec(tuple(reader.texts_named), option("text")))]
        answers = [place for place in answers if reader.labels_named or place not in prompts]
    else:
        prompts = _named(table, MESSAGES)[:1] or _prompt_candidates(table, answers)
    if not prompts:
        prompts = [
            place for place, cells in enumerate(table.columns) if place not in answers and looks_like_messages(cells[0])
        ]
    if prompts and _name(table, prompts[0]) == "prompt":  # with a completion, that is a layout of its own
        if answers and _name(table, answers[0]) == "completion":
            answers = answers[:1]
        if not with_labels or reader.labels_named or (answers and _name(table, answers[0]) == "completion"):
            prompts = prompts[:1]

    if len(prompts) == 1 and not reader.labels_named:
        has_messages = not answers and looks_like_messages(table.columns[prompts[0]][0])
        if _name(table, prompts[0]) in MESSAGES or (has_messages and _name(table, prompts[0]) not in PROMPTS):
            return ChatLayout(prompts[0], is_whole=True)
    if len(prompts) != 1 or (with_labels and len(answers) != 1):
        raise _unclear_columns(table, prompts, answers if with_labels else None)
    return ChatLayout(prompts[0], answer=answers[0] if with_labels else None)


def _find_layout(reader: Reader, table: Table, with_labels: bool) -> ChatLayout:
    layout = _main_columns(reader, table, with_labels)
    layout.is_csv = table.separator is not None

    def further(*names: str) -> int | None:
        return next((place for place in _named(table, names) if place not in layout.places), None)

    layout.system = further("system", "system_prompt")
    layout.tools = further(*TOOLS_KEYS)
    layout.arguments = further(ARGUMENTS)
    if not layout.is_whole:
        layout.history = further("history")
    if _name(table, layout.prompt) in TAKE_INPUT:
        layout.input = further(*INPUTS)
    return layout


def _require_no_unread_context(table: Table, read: list[int]) -> None:
    for place, name in enumerate(table.header):
        if place not in read and name.casefold() in UNREAD_CONTEXT and _is_filled(table, place):
            raise InputError(
                f"{table.name} has the column {name!r}, which chat does not read beside these others. Join it to the "
                "prompt, or rename it."
            )


def _require_no_unread_answers(columns: ChatColumns) -> None:
    """Refuse whole conversations that end before their answer, if another column seems to hold that."""
    table = columns.table
    for place in _named(table, (*ANSWERS, "chosen")):
        for row, cell in enumerate(table.columns[place]):
            if not cell:
                continue
            with columns.naming_row(row):
                messages = columns.layout.conversation(columns.cells(row), with_labels=False).messages
            if messages and messages[-1]["role"] != ASSISTANT:
                raise InputError(
                    f"The conversation on {table.place_of(row)} ends before its answer, which seems to be in the "
                    f"column {table.header[place]!r}. Give {option('label', table.header[place])}, as "
                    f"in:\n  {command_with(label=table.header[place])}"
                )


def _require_real_system_messages(table: Table, place: int) -> None:
    for row, cell in enumerate(table.columns[place] if table.separator else ()):
        if cell.casefold() in MAYBE_MISSING:
            raise table.fault(row, place, f"is {cell}, which marks a missing text. Leave the cell empty")


def _lines_as_prompts(reader: Reader, source: DataSource) -> ChatColumns:
    lines = (numbered for path in source.paths for numbered in enumerate(reader.text_file(path).lines(), 1))
    table = Table(source.name, ["prompt"]).filled((number, [line.strip()]) for number, line in lines if line.strip())
    reader.shown = {"prompt": table.columns[0]}
    return ChatColumns(table, ChatLayout(0))


def read_chat_columns(reader: Reader, source: DataSource, with_labels: bool) -> ChatColumns:
    if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
        raise InputError(
            f"For chat, {option('text')} names the column of prompts and {option('label')} that of answers. Give each "
            "once."
        )
    prompt = ColumnSpec(tuple(reader.texts_named) or (*MESSAGES, *PROMPTS, "input"), option("text"))
    is_table = with_labels or reader.text or source.is_surely_table
    if not is_table and not source.starts_as_table(prompt, reader.encoding):
        return _lines_as_prompts(reader, source)

    try:
        table = reader.table(source, [prompt], with_labels)
    except MissingColumnError as error:
        if reader.texts_named or len(error.header) < 2:
            raise
        # A spreadsheet with names of its own. Its columns may still be told by their cells, or else be listed.
        table = reader.table(source, [ColumnSpec((max(error.header, key=len),))], with_labels)
    columns = ChatColumns(table, layout := _find_layout(reader, table, with_labels))
    if layout.system is not None:
        _require_real_system_messages(table, layout.system)
    if with_labels:
        _require_no_unread_context(table, layout.places)
        columns.table, verdicts = without_rejected_rows(table, layout.places, reader.notes)
        reader.note_unread(table, [*layout.places, *verdicts])
        for place in layout.text_places:
            require_no_missing_text(columns.table, place)
        if layout.is_whole:
            _require_no_unread_answers(columns)
    return columns
