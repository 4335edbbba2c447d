"""Which of a table's columns hold which part of a conversation, and how one row's cells become that conversation."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benday.base.errors import InputError
from benday.data.chat.conversations import Conversation
from benday.data.chat.images import source_of
from benday.data.chat.messages import read_message
from benday.data.chat.template import ASSISTANT
from benday.data.chat.tools import is_missing, json_value
from benday.data.tables.table import JsonCell, exact_text
from benday.data.tables.text_columns import looks_like_messages

#: The usual names of the columns.
MESSAGES = ("messages", "conversations", "conversation")
QUESTIONS = ("question", "query", "problem")
PROMPTS = ("prompt", "instruction", *QUESTIONS, "text")
ANSWERS = ("completion", "response", "answer", "output", "solution")

#: A row's cells, by the places of their columns.
Cells = Mapping[int, str]


class CellError(InputError):
    """What is wrong with the cell at `place`, as the rest of a sentence that starts by naming the cell."""

    def __init__(self, problem: str, place: int = 0) -> None:
        super().__init__(problem)
        self.place = place


@contextmanager
def reading(place: int) -> Iterator[None]:
    """Turn an error from the block into one about the cell at that place."""
    try:
        yield
    except InputError as error:
        raise CellError(str(error), place) from error


def is_blank(cell: str) -> bool:
    """Return whether a cell of a column that only some rows fill is empty."""
    return cell in ("", "[]", "{}", "NaN")


def _data_in(cell: str) -> Any:
    return cell.value if isinstance(cell, JsonCell) else cell


def _images_in(cell: str) -> list[Any]:
    """Return the source of each image in a cell. A spreadsheet can hold a list of them only as JSON."""
    if is_blank(cell):
        return []
    given = json_value(cell, "a list of images") if cell.startswith('["') else _data_in(cell)
    return [source_of(image) for image in (given if isinstance(given, list) else [given]) if image is not None]


def arguments_in(cell: str) -> dict[str, Any]:
    """Return the template arguments in a cell."""
    arguments = {} if is_blank(cell) else json_value(_data_in(cell), "template arguments")
    if not isinstance(arguments, dict):
        raise InputError(f'is {cell:.60}. Write a JSON object, such as {{"enable_thinking": false}}')
    return arguments


@dataclass
class ChatLayout:
    """The place of each column that is read. It holds no data, so it can be sent to another process."""

    prompt: int
    is_whole: bool = False  # whether the prompt's column holds the whole conversation, with its answers
    is_csv: bool = False  # so that a list of messages can only be given as text
    system: int | None = None
    history: int | None = None  # the turns before the prompt
    input: int | None = None  # which follows the instruction, as Alpaca's input and Dolly's context do
    answer: int | None = None
    tools: int | None = None
    arguments: int | None = None
    images: int | None = None

    @property
    def text_places(self) -> list[int]:
        """The columns that hold a text or a list of messages."""
        return [place for place in (self.system, self.prompt, self.input, self.answer) if place is not None]

    @property
    def places(self) -> list[int]:
        others = self.history, self.tools, self.arguments, self.images
        return self.text_places + [place for place in others if place is not None]

    def value(self, cell: str, place: int) -> str | list[Any]:
        """Return a cell's text, which is empty if it is missing, or its list of messages.

        A JSON string is text, unless its column holds lists and nothing else.
        """
        if isinstance(cell, JsonCell):
            if isinstance(cell.value, list | dict):
                return cell.value if isinstance(cell.value, list) else [cell.value]
            return "" if is_missing(cell.value) else str(exact_text(cell))
        holds_lists = place == self.history or (self.is_whole and place == self.prompt)
        is_list = cell.startswith("[") if holds_lists else self.is_csv and looks_like_messages(cell)
        if not is_list:
            return exact_text(cell)
        try:
            return list(json.loads(cell))
        except (ValueError, RecursionError) as error:
            raise CellError(f"is not JSON ({error}). Save the file as JSON Lines", place) from error

    def _required_value(self, cells: Cells, place: int, with_labels: bool) -> str | list[Any]:
        value = self.value(cells[place], place)
        is_empty = not (value.strip() if isinstance(value, str) else value)
        if is_empty and (with_labels or cells[place] == "NaN"):
            raise CellError("is empty or NaN. Fill it in or remove the row", place)
        return value

    def _prompt_value(self, cells: Cells, with_labels: bool) -> str | list[Any]:
        prompt = self._required_value(cells, self.prompt, with_labels)
        if self.input is None or not (given := self.value(cells[self.input], self.input)):
            return prompt
        if not isinstance(prompt, str) or not isinstance(given, str):
            raise CellError("cannot be joined to the instruction. Write each as a text", self.input)
        return f"{prompt}\n\n{given}" if given.strip() else prompt

    def _opens_with(self, prompt: str | list[Any], system: str) -> bool:
        """Return whether the messages have that system message already. Some files repeat it in a column."""
        if not system or not prompt or isinstance(prompt, str):
            return False
        with reading(self.prompt):
            first = read_message(prompt[0])
        return first["role"] in ("system", "developer") and first["content"].strip() == exact_text(system).strip()

    def conversation(self, cells: Cells, with_labels: bool) -> Conversation:
        """Return a row's conversation. With labels, it has an answer, or else this raises `InputError`."""
        conversation = Conversation()
        if self.tools is not None and not is_blank(cells[self.tools]):
            with reading(self.tools):
                conversation.add_tools(_data_in(cells[self.tools]))
        if self.arguments is not None:
            with reading(self.arguments):
                conversation.arguments = arguments_in(cells[self.arguments])
        prompt = self._prompt_value(cells, with_labels)
        if self.system is not None and not self._opens_with(prompt, cells[self.system]):
            with reading(self.system):
                conversation.add_messages(self.value(cells[self.system], self.system), "system", may_learn=False)
        if self.history is not None and not is_blank(cells[self.history]):
            with reading(self.history):
                conversation.add_history(self.value(cells[self.history], self.history), may_learn=with_labels)
        with reading(self.prompt):
            conversation.add_messages(prompt, "user", may_learn=with_labels and self.is_whole)
        if self.answer is not None:
            with reading(self.answer):
                conversation.add_answer(self._required_value(cells, self.answer, with_labels))
        if self.images is not None:
            with reading(self.images):
                conversation.add_images(_images_in(cells[self.images]))

        if with_labels and not conversation.learned and not conversation.has_unwanted_answer:
            place = self.prompt if self.answer is None else self.answer
            raise CellError("has no answer by the assistant. Add one or remove the row", place)
        return conversation

    def prompt_conversation(self, cells: Cells) -> Conversation:
        """Return the conversation that a row asks the model to answer. If it ends in an answer, that is left out."""
        conversation = self.conversation(cells, with_labels=False)
        if conversation.messages and conversation.messages[-1]["role"] == ASSISTANT:
            conversation.messages.pop()
        conversation.messages = conversation.messages or [{"role": "user", "content": ""}]
        return conversation
