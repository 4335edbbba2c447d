"""Finds where a chat template puts each message, by rendering the conversation with marks around its texts."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from benday.data.chat.messages import REASONING_KEYS, calls_of
from benday.data.chat.template import Message

#: Unicode keeps these characters for a program's own use.
START, NUMBER_END, END = "\ufdd1", "\ufdd2", "\ufdd3"
MARKED_TEXT = re.compile(f"{START}(\\d+){NUMBER_END}[^{START}{END}]*{END}")
#: Put before an indented answer, such as code, so that a template which trims its messages leaves the first line whole.
KEEP_INDENT = "\ufdd4"
#: A word as a template would look for it in a message, such as <think> or /no_think.
KEYWORD = re.compile(r"[</\[]([^\W\d]\w*)")
MOST_KNOWN = 64
Render = Callable[[Sequence[Message]], str]


class Placement(NamedTuple):
    """Where a message's texts start and end in the rendered conversation, and the template's text around them."""

    before: str
    start: int
    end: int
    after: str


def _marked(text: str, position: int) -> str:
    return f"{START}{position}{NUMBER_END}{text}{END}"


def _as_in_json(text: str) -> str:
    """Return the text as it stands in a JSON string, which is how some templates write a tool's result."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def texts_of(message: Message) -> dict[str, str]:
    """Return the message's texts by their keys, in the order in which templates write them."""
    texts = {key: message.get(key) for key in (*REASONING_KEYS, "content")}
    return {key: text for key, text in texts.items() if isinstance(text, str) and text.strip()}


def called_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in calls_of(message)]


def _with_marks(message: Message, position: int, trim: bool) -> Message:
    marked = dict(message)
    for key, text in texts_of(message).items():
        marked[key] = _marked(text.strip() if trim else text, position)
    if calls := calls_of(message):
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": _marked(call["function"]["name"], position)}}
            for call in calls
        ]
    return marked


def _numbered_texts(messages: Sequence[Message], trim: bool) -> list[tuple[int, str]]:
    """Return each text of the messages as it should be rendered, with the position of its message."""
    return [
        (position, (text.strip() if trim else text).replace(KEEP_INDENT, ""))
        for position, message in enumerate(messages)
        for text in (*texts_of(message).values(), *called_names(message))
    ]


def _gaps_between_marks(render: Render, messages: Sequence[Message], trim: bool) -> list[str] | None:
    """Return the template's own text around the texts, or None unless it shows each of them once and in order."""
    marked_messages = [_with_marks(message, position, trim) for position, message in enumerate(messages)]
    parts = MARKED_TEXT.split(render(marked_messages))
    is_in_order = parts[1::2] == [str(position) for position, _ in _numbered_texts(messages, trim)]
    return parts[::2] if is_in_order else None


def _placements(rendered: str, texts: list[tuple[int, str]], gaps: list[str]) -> dict[int, Placement] | None:
    """Return where each message is, if `rendered` is exactly these texts with these gaps around them."""
    if len(gaps) != len(texts) + 1 or not rendered.startswith(gaps[0]):
        return None
    found: dict[int, Placement] = {}
    start = len(gaps[0])
    for (position, text), (before, after) in zip(texts, pairwise(gaps), strict=True):
        spelling = text if rendered.startswith(text + after, start) else _as_in_json(text)
        if not rendered.startswith(spelling + after, start):
            return None
        end = start + len(spelling)
        first = found.get(position)
        found[position] = first._replace(end=end, after=after) if first else Placement(before, start, end, after)
        start = end + len(after)
    return found if start == len(rendered) else None


class MessageFinder:
    """Finds the messages in the conversations that one template has rendered.

    Conversations with the same roles mostly have the same gaps between their texts. So those of the last one are tried
    first, which saves rendering with marks.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], tuple[bool, list[str]]] = {}  # by the roles: whether it trims, and the gaps

    def placements(self, render: Render, messages: Sequence[Message], rendered: str) -> dict[int, Placement] | None:
        """Return the placement of each message that is not empty, by the message's position.

        Return None unless the text has each message once, whole and in order. Of a call, only the name is looked for.
        """
        roles, trims = tuple(message["role"] for message in messages), False
        if roles in self._known:
            trims, known_gaps = self._known[roles]
            if found := _placements(rendered, _numbered_texts(messages, trims), known_gaps):
                return found
        for trim in (trims, not trims):
            gaps = _gaps_between_marks(render, messages, trim)
            if gaps and (found := _placements(rendered, _numbered_texts(messages, trim), gaps)):
                if len(self._known) == MOST_KNOWN:
                    self._known.clear()
                self._known[roles] = trim, gaps
                return found
        return None


def shown_contents(render: Render, messages: Sequence[Message]) -> dict[int, str]:
    """Return what the template shows of each message's content, by position, even if it cuts off one of the ends."""
    marked_messages = [
        {**message, "content": _marked(message["content"], position) + f"{position}{NUMBER_END}"}
        if "content" in texts_of(message)
        else message
        for position, message in enumerate(messages)
    ]
    parts = re.split(f"([{START}{END}])(\\d+){NUMBER_END}", render(marked_messages))
    texts, marks, positions = parts[::3], parts[1::3], parts[2::3]
    numbers: dict[int, set[int]] = {}
    for number, (mark, position) in enumerate(zip(marks, positions, strict=True)):
        numbers.setdefault(int(position), set()).add(number + 1 if mark == START else number)
    return {position: " ".join(texts[number] for number in sorted(own)) for position, own in numbers.items()}


def has_texts(rendered: str, texts: Sequence[str], template_source: str) -> bool:
    """Return whether `rendered` has all of the texts, but for white space and the template's keywords."""
    missing = []
    for text in sorted(texts, key=len, reverse=True):  # a short text may also be a part of a longer one
        text = text.replace(KEEP_INDENT, "").strip()
        if found := next((spelling for spelling in (text, _as_in_json(text)) if spelling in rendered), None):
            rendered = rendered.replace(found, " ", 1)
        else:
            missing.append(text)
    if not missing:
        return True
    keywords = set(KEYWORD.findall(template_source))
    plain = KEYWORD.sub(lambda match: " " if match[1] in keywords else match[0], " ".join(missing))
    return Counter(re.findall(r"\w+", plain)) <= Counter(re.findall(r"\w+", rendered))
