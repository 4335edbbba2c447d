"""A conversation, which is put together from a row's cells, and which of its answers are to be learned.

An error's subject is the cell that was being added.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.messages import REASONING, SOURCES, TOOL, calls_of, read_message
from benday.data.chat.template import ASSISTANT, IMAGE, Message, Tool
from benday.data.chat.tools import read_tools
from benday.data.chat.verdicts import is_wanted

TOOLS_KEYS = ("tools", "functions")
#: How LLaVA's and LLaMA-Factory's files mark an image's place in a text.
IMAGE_TAG = "<image>"


@dataclass
class Conversation:
    """A row's messages, tools and template arguments, and which of its answers the loss covers."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    learned: list[int] = field(default_factory=list)  # the positions of the answers that are scored
    has_unwanted_answer: bool = False
    images: list[Any] = field(default_factory=list)  # the source of each, or None until a column has given it

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message["role"] == TOOL or calls_of(message) for message in self.messages)

    @property
    def has_reasoning(self) -> bool:
        return any(REASONING in message for message in self.messages)

    def add(self, message: dict[str, Any], may_learn: bool) -> None:
        """Append a message. `may_learn` is false for one that is part of a prompt."""
        for key in TOOLS_KEYS:  # some files list the tools in the system message
            if given := message.pop(key, None):
                self.add_tools(given)
        self.images += message.pop(SOURCES, ())
        is_empty = not message["content"].strip() and not calls_of(message) and REASONING not in message
        if may_learn and message["role"] == ASSISTANT and not is_empty:
            if is_wanted(message):
                self.learned.append(len(self.messages))
            else:
                self.has_unwanted_answer = True
        self.messages.append(message)

    def add_images(self, given: list[Any]) -> None:
        """Put a column's images where parts or tags mark their places, or else before the user's first message."""
        if not self.images:
            self._mark_places(len(given))
        if given == self.images or (not given and None not in self.images):
            return
        if len(given) != (places := self.images.count(None)):
            raise InputError(
                f"has {len(given)} images, and the row's messages mark places for {places}. Make the numbers agree"
            )
        remaining = iter(given)
        self.images = [next(remaining) if source is None else source for source in self.images]

    def _mark_places(self, count: int) -> None:
        for position, message in enumerate(self.messages):
            if message["role"] not in (ASSISTANT, "system"):
                self.images += [None] * message["content"].count(IMAGE_TAG)
                self.messages[position] = {**message, "content": message["content"].replace(IMAGE_TAG, IMAGE)}
        if self.images or not count:
            return
        first = next((position for position, message in enumerate(self.messages) if message["role"] == "user"), None)
        if first is None:
            raise InputError("has an image, and the row has no message by the user to show it in. Add one")
        self.messages[first] = {**self.messages[first], "content": IMAGE * count + self.messages[first]["content"]}
        self.images = [None] * count

    def add_tools(self, given: Any) -> None:
        self.tools += [tool for tool in read_tools(given) if tool not in self.tools]

    def add_messages(self, value: str | list[Any], role: str, may_learn: bool) -> None:
        """Append a cell's messages, or its text as one message in that `role`."""
        if isinstance(value, list):
            for given in value:
                self.add(read_message(given), may_learn)
        elif value.strip():
            self.add({"role": role, "content": value}, may_learn)

    def add_history(self, history: str | list[Any], may_learn: bool) -> None:
        """Append earlier turns, each a message or a pair of a question and its answer."""
        for turn in history if isinstance(history, list) else [history]:
            if isinstance(turn, dict):
                self.add(read_message(turn), may_learn)
                continue
            if not isinstance(turn, list) or len(turn) != 2 or not all(isinstance(text, str) for text in turn):
                raise InputError(f'holds {turn!r:.60}. Write earlier turns as [["question", "answer"], ...]')
            for role, text in zip(("user", ASSISTANT), turn, strict=True):
                self.add(read_message({"role": role, "content": text}), may_learn)

    def add_answer(self, value: str | list[Any]) -> None:
        """Append a cell's answer to a prompt. In preference data, a list of messages first repeats that prompt."""
        if not isinstance(value, list):
            self.add_messages(value, ASSISTANT, may_learn=True)
            return
        messages = list(map(read_message, value))
        prompt_system, prompt = _split_system(self.messages)
        own_system, turns = _split_system(messages)
        systems_agree = not prompt_system or not own_system or prompt_system == own_system
        if prompt and turns[: len(prompt)] == prompt and systems_agree:
            if not prompt_system:
                self.messages[:0] = messages[: len(own_system)]
                self.learned = [position + len(own_system) for position in self.learned]
            messages = messages[len(own_system) + len(prompt) :]
        elif prompt and prompt[-1][0] == "user" and messages and messages[0]["role"] != ASSISTANT:
            raise InputError(
                "starts with neither an answer nor the row's prompt. If it holds the whole conversation, name it with "
                f"{option('text')} and leave out {option('label')}"
            )
        for message in messages:
            self.add(message, may_learn=True)


def _split_system(messages: Sequence[Message]) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the role and trimmed text of the opening system messages, and those of the rest."""
    turns = [(message["role"], message["content"].strip()) for message in messages]
    system = list(takewhile(lambda turn: turn[0] in ("system", "developer"), turns))
    return system, turns[len(system) :]
