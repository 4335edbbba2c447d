"""Reads conversations from the cells of a table, and which of their answers are to be learned."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.template import ASSISTANT, Message
from benday.data.chat.verdicts import is_wanted
from benday.data.tables.table import JsonCell, Table, exact_text, valid_unicode
from benday.data.tables.text_columns import looks_like_messages

ROLES = ("system", "developer", "user", ASSISTANT, "tool")
#: ShareGPT's names, and others.
ROLE_ALIASES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}


@dataclass
class Conversation:
    """A row's messages, and which of its answers the loss covers."""

    messages: list[Message] = field(default_factory=list)
    learned: list[int] = field(default_factory=list)  # the positions of the answers that are scored
    has_unwanted_answer: bool = False

    def add(self, message: dict[str, Any], may_learn: bool) -> None:
        """Append a message. `may_learn` is false for one that is part of a prompt."""
        if may_learn and message["role"] == ASSISTANT and message["content"].strip():
            if is_wanted(message):
                self.learned.append(len(self.messages))
            else:
                self.has_unwanted_answer = True
        self.messages.append(message)


def _is_missing(value: Any) -> bool:
    """Return whether the value is null, or the NaN that pandas writes for null."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def content_text(content: Any) -> str | None:
    """Return a message's text, which may be given as a list of parts. Return None if any of it is not text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return None
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            return None
        if part.get("type") not in (None, "text", "input_text", "output_text"):
            return None
    return "".join(part["text"] for part in content)


def _message(given: Any) -> dict[str, Any]:
    """Return the message under the keys and roles that templates expect."""
    entries = given.items() if isinstance(given, dict) else ()
    message = {key.casefold(): value for key, value in entries if not _is_missing(value)}
    role = message.pop("role", None) or message.pop("from", None)
    content = message.pop("value", message.get("content"))
    if message.get("tool_calls") or message.get("function_call"):
        raise InputError("has a tool call, which chat does not learn. Write it as the answer's text, or remove the row")
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise InputError(
            "is not a list of messages that each have a role and a content. Fix or remove the row, or, for an answer "
            "that is itself JSON, write that as a string"
        )
    if (text := content_text(content)) is None:
        raise InputError("has a message with a part that is not text, such as an image. Remove the part or the row")
    has_skipped_part = isinstance(content, list) and not all(map(is_wanted, content))
    if has_skipped_part or message.get("train_detail"):
        raise InputError("marks parts of a message to learn, and one is learned whole or not at all. Remove the marks")
    role = role.strip().casefold()
    if (role := ROLE_ALIASES.get(role, role)) not in ROLES:
        raise InputError(f"has the role {role!r}. Write system, user or assistant")
    message |= {"role": role, "content": text}
    return {key: valid_unicode(value) if isinstance(value, str) else value for key, value in message.items()}


def cell_value(table: Table, row: int, place: int, holds_messages: bool = False) -> str | list[Any]:
    """Return the cell's text, which is empty if it is missing, or its list of messages.

    A JSON string is text, unless the column `holds_messages` and nothing else. A CSV file can have lists only as text.
    """
    cell = table.columns[place][row]
    if isinstance(cell, JsonCell):
        if isinstance(cell.value, list | dict):
            return cell.value if isinstance(cell.value, list) else [cell.value]
        return "" if _is_missing(cell.value) else str(exact_text(cell))
    is_list = cell.startswith("[") if holds_messages else table.separator and looks_like_messages(cell)
    if not is_list:
        return exact_text(cell)
    try:
        return list(json.loads(cell))
    except (ValueError, RecursionError) as error:
        raise table.fault(row, place, f"is not JSON ({error}). Save the file as JSON Lines") from error


def add_messages(conversation: Conversation, value: str | list[Any], role: str, may_learn: bool) -> None:
    """Append a cell's messages, or its text as one message in that `role`. An error's subject is the cell."""
    if isinstance(value, list):
        for given in value:
            conversation.add(_message(given), may_learn)
    elif value.strip():
        conversation.add({"role": role, "content": value}, may_learn)


def _split_system(messages: Sequence[Message]) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the role and trimmed text of the opening system messages, and those of the rest."""
    turns = [(message["role"], message["content"].strip()) for message in messages]
    system = list(takewhile(lambda turn: turn[0] in ("system", "developer"), turns))
    return system, turns[len(system) :]


def add_answer(conversation: Conversation, value: str | list[Any]) -> None:
    """Append a cell's answer to a prompt. In preference data, a list of messages first repeats that prompt."""
    if not isinstance(value, list):
        add_messages(conversation, value, ASSISTANT, may_learn=True)
        return
    messages = list(map(_message, value))
    prompt_system, prompt = _split_system(conversation.messages)
    own_system, turns = _split_system(messages)
    systems_agree = not prompt_system or not own_system or prompt_system == own_system
    if prompt and turns[: len(prompt)] == prompt and systems_agree:
        if not prompt_system:
            conversation.messages[:0] = messages[: len(own_system)]
        messages = messages[len(own_system) + len(prompt) :]
    elif prompt and prompt[-1][0] == "user" and messages and messages[0]["role"] != ASSISTANT:
        raise InputError(
            "starts with neither an answer nor the row's prompt. If it holds the whole conversation, name it with "
            f"{option('text')} and leave out {option('label')}"
        )
    for message in messages:
        conversation.add(message, may_learn=True)
