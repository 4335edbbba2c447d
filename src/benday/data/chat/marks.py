"""Finds where a chat template puts each message, by rendering the conversation with marks around its texts."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benday.data.chat.messages import REASONING_KEYS, calls_of
from benday.data.chat.template import Message

#: Unicode keeps these characters for a program's own use.
START, NUMBER_END, END = "\ufdd1", "\ufdd2", "\ufdd3"
MARKED_TEXT = re.compile(f"{START}(\\d+){NUMBER_END}([^{START}{END}]*){END}")
#: Put before an indented answer, such as code, so that a template which trims its messages leaves the first line whole.
KEEP_INDENT = "\ufdd4"
#: A word as a template would look for it in a message, such as <think> or /no_think.
KEYWORD = re.compile(r"[</\[]([^\W\d]\w*)")
Render = Callable[[Sequence[Message]], str]


class Placement(NamedTuple):
    """Where a message's texts start and end in the rendered conversation, and the template's text around them."""

    before: str
    start: int
    end: int
    after: str


def _marked(text: str, position: int) -> str:
    return f"{START}{position}{NUMBER_END}{text}{END}"


def _spellings(text: str) -> tuple[str, str]:
    """Return the text as it is, and as it stands in a JSON string."""
    return text, json.dumps(text, ensure_ascii=False)[1:-1]


def texts_of(message: Message) -> dict[str, str]:
    """Return the message's texts by their keys, in the order in which templates write them."""
    texts = {key: message.get(key) for key in (*REASONING_KEYS, "content")}
    return {key: text for key, text in texts.items() if isinstance(text, str) and text.strip()}


def called_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in calls_of(message)]


def _with_marks(message: Message, texts: dict[str, str], position: int) -> Message:
    marked = {**message, **{key: _marked(text, position) for key, text in texts.items()}}
    if calls := calls_of(message):
        marked["tool_calls"] = [
            call | {"function": call["function"] | {"name": _marked(call["function"]["name"], position)}}
            for call in calls
        ]
    return marked


def placements(render: Render, messages: Sequence[Message], text: str, trim: bool) -> dict[int, Placement] | None:
    """Return the placement in `text` of each message that is not empty, by the message's position.

    Return None unless the text has each message once, whole and in order. Of a tool call, only the name is looked for.
    `trim` is a guess at whether the template trims the messages.
    """
    marked_messages, expected = [], []
    for position, message in enumerate(messages):
        texts = {key: own.strip() if trim else own for key, own in texts_of(message).items()}
        marked_messages.append(_with_marks(message, texts, position))
        expected += [(position, own.replace(KEEP_INDENT, "")) for own in (*texts.values(), *called_names(message))]
    parts = MARKED_TEXT.split(render(marked_messages))
    gaps, numbers, contents = parts[::3], parts[1::3], parts[2::3]
    del parts[1::3]
    if len(contents) != len(expected) or "".join(parts) != text:
        return None

    found: dict[int, Placement] = {}
    end = 0
    for index, (position, own) in enumerate(expected):
        if numbers[index] != str(position) or (contents[index] != own and contents[index] not in _spellings(own)):
            return None
        start = end + len(gaps[index])
        end = start + len(contents[index])
        if position in found:
            found[position] = found[position]._replace(end=end, after=gaps[index + 1])
        else:
            found[position] = Placement(gaps[index], start, end, gaps[index + 1])
    return found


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
        if found := next((spelling for spelling in _spellings(text) if spelling in rendered), None):
            rendered = rendered.replace(found, " ", 1)
        else:
            missing.append(text)
    if not missing:
        return True
    keywords = set(KEYWORD.findall(template_source))
    plain = KEYWORD.sub(lambda match: " " if match[1] in keywords else match[0], " ".join(missing))
    return Counter(re.findall(r"\w+", plain)) <= Counter(re.findall(r"\w+", rendered))
