"""Reads conversations from the cells of a table, and which of their answers are to be learned."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from benday.base.errors import InputError
from benday.data.chats import ASSISTANT, Message
from benday.data.tables import JsonCell, Table, exact_text, valid_unicode
from benday.data.text_columns import looks_like_messages

ROLES = ("system", "developer", "user", ASSISTANT, "tool")
#: ShareGPT's names, and others.
ROLE_ALIASES = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}
#: The keys with which other trainers' files say whether to learn a message, and those which say the opposite.
LEARN_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_scale")
SKIP_KEYS = ("mask", "masked")
#: The columns that say whether a row is a good example, as in unpaired preference data.
VERDICT_COLUMNS = ("label", "kto_tag", "desirable")
TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    learned: list[int] = field(default_factory=list)  # the positions of the answers that are scored
    has_unwanted_answer: bool = False

    def add(self, message: dict[str, Any], may_learn: bool) -> None:
        """Append a message. `may_learn` is false for one that is part of a prompt."""
        if may_learn and message["role"] == ASSISTANT and message["content"].strip():
            if _is_wanted(message):
                self.learned.append(len(self.messages))
            else:
                self.has_unwanted_answer = True
        self.messages.append(message)


def _is_wanted(message: Message) -> bool:
    is_wanted = True
    for key in (*LEARN_KEYS, *SKIP_KEYS):
        if key in message:
            truth = TRUTHS.get(str(message[key]).casefold())
            if truth is None:
                raise InputError(
                    f"has an answer whose {key!r} is {message[key]!r:.40}. An answer is learned whole or not at all, "
                    "so write 1 or 0"
                )
            is_wanted &= truth == (key in LEARN_KEYS)
    return is_wanted


def _is_missing(value: Any) -> bool:
    """Whether it is null, or the NaN that pandas writes for that."""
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
            "is not a list of messages that each have a role and a content. Mend or remove the row, or, for an answer "
            "that is itself JSON, write that as a string"
        )
    if (text := content_text(content)) is None:
        raise InputError("has a message with a part that is not text, such as an image. Remove the part or the row")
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
        return "" if _is_missing(cell.value) else str(cell)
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


def rejected_rows(table: Table, place: int) -> set[int] | None:
    """Return the rows that this column marks as not to be learned, or None if it says nothing of the kind."""
    name = table.header[place].casefold()
    if name not in (*VERDICT_COLUMNS, *LEARN_KEYS):
        return None
    values = {cell.casefold() for cell in table.columns[place]} - {"", "nan"}
    if name in VERDICT_COLUMNS and not values <= {"true", "false"}:
        is_ambiguous = values <= {*TRUTHS, "-1", "-1.0"} and not all(map(TRUTHS.get, values))
        if not is_ambiguous:
            return None
        raise InputError(
            f"The column {table.header[place]!r} of {table.name} may hold classes, or mark the answers to avoid. Write "
            "true and false to learn only the true rows, or rename the column to learn them all."
        )
    if not values <= TRUTHS.keys():
        if values.isdisjoint(text for text, truth in TRUTHS.items() if not truth):
            return None
        raise InputError(
            f"The column {table.header[place]!r} of {table.name} holds other values than 1 and 0, and a row is learned "
            "whole or not at all. Write 1 or 0, or rename the column to learn all rows."
        )
    return {row for row, cell in enumerate(table.columns[place]) if TRUTHS.get(cell.casefold()) is False}
