"""Conversations from a table, and which of their tokens are answers."""

import json
import operator
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from benday.data.chats import ChatTemplate, Message
from benday.data.tables import JsonCell, Table
from benday.data.text_columns import CHAT
from benday.data.tokens import TextSettings

#: ShareGPT's names, and others.
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
ANSWER = "assistant"
MARK = "\ue000"  # no text has it
#: A template may put so many tokens of white space between an answer and its end token.
MOST_BEFORE_END = 2


def _shared(first: Sequence[object], second: Sequence[object]) -> int:
    """For how long they start alike."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second)))


def value_in(table: Table, row: int, place: int) -> Any:
    """A CSV file has its lists as JSON."""
    cell = table.columns[place][row]
    if isinstance(cell, JsonCell):
        return cell.value if isinstance(cell.value, list | dict) else str(cell)
    try:
        return json.loads(cell) if CHAT.match(cell) or cell.startswith('[{"') else cell
    except ValueError as error:
        raise table.fault(row, place, f"is not JSON ({error}). Save the file as JSON Lines") from error


def messages_in(table: Table, row: int, place: int, role: str) -> list[Message]:
    """The cell is a list of them, or the text of one in that `role`."""
    given = value_in(table, row, place)
    if isinstance(given, str):
        return [{"role": role, "content": given}] if given else []
    messages: list[Message] = []
    for each in given if isinstance(given, list) else [None]:
        entries = {key.casefold(): value for key, value in each.items()} if isinstance(each, dict) else {}
        who, content = (
            entries.pop("role", None) or entries.pop("from", None),
            entries.pop("value", entries.get("content")),
        )
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        if (
            not isinstance(who, str)
            or not isinstance(content, str)
            or entries.get("tool_calls")
            or entries.get("weight") == 0
        ):
            problem = (
                "is not a list of messages that each have a role and a content of text, with no tool call or weight"
            )
            raise table.fault(row, place, f"{problem}. Mend or remove the row")
        if (who := ROLES.get(who.casefold(), who.casefold())) not in ("system", "developer", "user", ANSWER, "tool"):
            raise table.fault(row, place, f"has the role {who!r}. Write system, user or assistant")
        messages.append(entries | {"role": who, "content": content})
    return messages


def _answer_spans(template: ChatTemplate, messages: list[Message], text: str) -> Iterator[tuple[int, int]]:
    """Each is where the text changes with that answer, which also holds if the template rewrites earlier turns."""
    for place in (place for place, each in enumerate(messages) if each["role"] == ANSWER):
        other = template.render([*messages[:place], {**messages[place], "content": MARK}, *messages[place + 1 :]])
        start, end = _shared(text, other), len(text) - _shared(text[::-1], other[::-1])
        prompt = template.render(messages[:place], awaits_answer=True) if place else text
        yield min(start, len(prompt)) if text.startswith(prompt) else start, max(start, end)


def scored_tokens(
    template: ChatTemplate, settings: TextSettings, messages: list[Message]
) -> tuple[list[int], list[bool]]:
    """The conversation's ids, and whether each is part of an answer or its end token."""
    text = template.render(messages)
    spans = list(_answer_spans(template, messages, text))
    ids, *parts = settings.ids_of([text, *(text[:edge] for span in spans for edge in span)])
    edges, is_scored = [_shared(ids, each) for each in parts], [False] * len(ids)
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        following = range(end, min(end + MOST_BEFORE_END + 1, len(ids)))
        closing = next((place for place in following if ids[place] in settings.special_ids), None)
        stop = min(end + 1, len(ids)) if closing is None else closing + 1
        is_scored[start:stop] = [True] * (stop - start)
    return ids, [False, *is_scored[1:]]
