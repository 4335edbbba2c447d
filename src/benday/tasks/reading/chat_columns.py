"""Finds the columns of a table that make up a conversation, and reads its rows."""

import re
from dataclasses import dataclass
from pathlib import Path

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.conversations import Conversation, add_answer, add_messages, cell_value
from benday.data.chat.template import ASSISTANT
from benday.data.chat.verdicts import without_rejected_rows
from benday.data.labels.classes import MAYBE_MISSING
from benday.data.sources.separated import starts_as_table
from benday.data.tables.formats import has_table_suffix
from benday.data.tables.table import ColumnSpec, Table
from benday.data.tables.text_columns import require_no_missing_text
from benday.tasks.reading.reader import Reader

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "text")
ANSWERS = ("completion", "response", "answer", "output")
#: An answer depends on what these columns hold, so it would be wrong to learn it without them.
UNREAD_CONTEXT = ("tools", "functions", "input", "context", "documents", "history", "image", "images", "audio", "video")
#: Special tokens at the end of a rendered example, such as </s>.
CLOSING_TOKENS = re.compile(r"(<[^<>\s]+>\s*){1,3}$")


@dataclass
class ChatColumns:
    """A table, and the place of each column that is read."""

    table: Table
    prompt: int
    is_whole: bool = False  # whether the prompt's column holds the whole conversation, with its answers
    system: int | None = None
    input: int | None = None  # which follows the instruction, in Alpaca's files
    answer: int | None = None

    @property
    def places(self) -> list[int]:
        return [place for place in (self.system, self.prompt, self.input, self.answer) if place is not None]

    def has_turns(self) -> bool:
        """Return whether any row has a list of messages, which only a chat template can lay out."""
        return any(
            isinstance(cell_value(self.table, row, place, self.is_whole and place == self.prompt), list)
            for place in self.places
            for row in range(len(self.table))
        )

    def conversation(self, row: int, with_labels: bool) -> Conversation:
        table, conversation = self.table, Conversation()
        for place, role in ((self.system, "system"), (self.prompt, "user"), (self.answer, ASSISTANT)):
            if place is None:
                continue
            is_whole = self.is_whole and place == self.prompt
            value = cell_value(table, row, place, holds_messages=is_whole)
            is_empty = not (value.strip() if isinstance(value, str) else value)
            if is_empty and place != self.system and (with_labels or table.columns[place][row] == "NaN"):
                raise table.fault(row, place, "is empty or NaN. Fill it in or remove the row")
            if place == self.prompt and self.input is not None and (given := cell_value(table, row, self.input)):
                if not isinstance(value, str) or not isinstance(given, str):
                    raise table.fault(row, self.input, "cannot be joined to the instruction. Write each as a text")
                value = f"{value}\n\n{given}" if given.strip() else value
            try:
                if place == self.answer:
                    add_answer(conversation, value)
                else:
                    add_messages(conversation, value, role, may_learn=with_labels and is_whole)
            except InputError as error:
                raise table.fault(row, place, str(error)) from error
        if with_labels:
            self._require_answer(row, conversation)
        return conversation

    def _require_answer(self, row: int, conversation: Conversation) -> None:
        table = self.table
        if self.is_whole and conversation.messages[-1]["role"] != ASSISTANT:
            for place in ColumnSpec((*ANSWERS, "chosen")).places(table.header):
                if table.columns[place][row]:
                    raise InputError(
                        f"The conversation on line {table.lines[row]} of {table.name} ends before its answer, which "
                        f"seems to be in the column {table.header[place]!r}. Give "
                        f"{option('label', table.header[place])}."
                    )
        if not conversation.learned and not conversation.has_unwanted_answer:
            raise InputError(
                f"Line {table.lines[row]} of {table.name} has no answer by the assistant. Add one or remove the row."
            )


def _require_no_unread_context(table: Table, read: list[int]) -> None:
    for place, name in enumerate(table.header):
        if place not in read and name.casefold() in UNREAD_CONTEXT and set(table.columns[place]) - {"", "[]", "NaN"}:
            raise InputError(
                f"{table.name} has the column {name!r}, which chat does not read. Join it to the prompt, or rename it."
            )


def _ends_with_answers(table: Table, place: int, answer: ColumnSpec) -> bool:
    """Return whether a column holds each example as it is rendered, with its answer at the end."""
    for answer_place in answer.places(table.header):
        texts = (CLOSING_TOKENS.sub("", cell).rstrip() for cell in table.columns[place])
        pairs = zip(texts, table.columns[answer_place], strict=True)
        if all(own and text != own and text.endswith(own) for text, own in pairs):
            return True
    return False


def _default_prompt_place(table: Table, place: int, answer: ColumnSpec) -> int:
    """Return the column of prompts, given the one whose name fits best. It must not give the answers away."""
    name, instruction = table.header[place].casefold(), ColumnSpec(("instruction",), option("text"))
    if name == "prompt" and instruction.places(table.header) and _ends_with_answers(table, place, answer):
        return table.find(instruction)
    if name == "text" and _ends_with_answers(table, place, answer):
        raise InputError(
            f"The column {table.header[place]!r} of {table.name} ends with each row's answer. Name the column of "
            f"prompts with {option('text')}, or learn the whole texts with {option('task', 'lm')}."
        )
    for text_place in ColumnSpec(("text",)).places(table.header) if name == "instruction" else ():
        pairs = zip(table.columns[place], table.columns[text_place], strict=True)
        if not any(own in text for own, text in pairs) and any(table.columns[text_place]):
            raise InputError(
                f"{table.name} has both an instruction and a text. Rename the text's column to 'input' to put it after "
                f"the instruction, or choose one of the two with {option('text')}."
            )
    return place


def _require_real_system_messages(table: Table, place: int) -> None:
    for row, cell in enumerate(table.columns[place] if table.separator else ()):
        if cell.casefold() in MAYBE_MISSING:
            raise table.fault(row, place, f"is {cell}, which marks a missing text. Leave the cell empty")


def _lines_as_prompts(reader: Reader, path: Path) -> ChatColumns:
    lines = enumerate(reader.content(path).split("\n"), 1)
    table = Table(repr(str(path)), ["prompt"]).filled(
        (number, [line.strip()]) for number, line in lines if line.strip()
    )
    reader.shown = {"prompt": table.columns[0]}
    return ChatColumns(table, 0)


def read_chat_columns(reader: Reader, path: Path, with_labels: bool) -> ChatColumns:
    if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
        raise InputError(
            f"For chat, {option('text')} names the column of prompts and {option('label')} that of answers. Give each "
            "once."
        )
    prompt = ColumnSpec(tuple(reader.texts_named) or (*MESSAGES, *PROMPTS), option("text"))
    answer = ColumnSpec(tuple(reader.labels_named) or ANSWERS, option("label"))
    is_table = with_labels or reader.text or has_table_suffix(path)
    if not is_table and not starts_as_table(path, prompt, reader.encoding):
        return _lines_as_prompts(reader, path)

    table = reader.table(path, [prompt], with_labels)
    columns = ChatColumns(table, table.find(prompt))
    if not reader.texts_named:
        columns.prompt = _default_prompt_place(table, columns.prompt, answer)
    name = table.header[columns.prompt].casefold()
    has_no_answers = with_labels and name not in PROMPTS and not answer.places(table.header)
    columns.is_whole = not reader.label and (name in MESSAGES or has_no_answers)
    if with_labels and not columns.is_whole:
        columns.answer = table.find(answer)
    if (system := ColumnSpec(("system", "system_prompt"))).places(table.header):
        columns.system = table.find(system)
        _require_real_system_messages(table, columns.system)
    if name == "instruction" and (given := ColumnSpec(("input",))).places(table.header):
        columns.input = table.find(given)
    if with_labels:
        _require_no_unread_context(table, columns.places)
        columns.table, verdicts = without_rejected_rows(table, columns.places, reader.notes)
        reader.note_unread(table, [*columns.places, *verdicts])
        for place in columns.places:
            require_no_missing_text(columns.table, place)
    return columns
