"""Turns conversations into token ids, so that each answer is learned after the tokens that generation will give."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.answer_format import AnswerFormat, answer_format
from benday.data.chat.template import ASSISTANT, TRAINING_DATE, ChatTemplate, Message
from benday.data.processors.text import TextSettings

#: Where templates look for an answer's reasoning, if it is not in the content.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
#: Unicode keeps these characters for a program's own use. The first three show where a template puts a text.
START, NUMBER_END, END = "\ufdd1", "\ufdd2", "\ufdd3"
MARKED_TEXT = re.compile(f"{START}(\\d+){NUMBER_END}([^{START}{END}]*){END}")
#: Put before an indented answer, such as code, so that a template which trims its messages leaves the first line whole.
KEEP_INDENT = "\ufdd4"
INDENTED = re.compile(r"[\r\n]*(\t|  )")
#: A word as a template would look for it in a message, such as <think> or /no_think.
KEYWORD = re.compile(r"[</\[]([^\W\d]\w*)")


@dataclass
class ChatRow:
    """One training row, which grows piece by piece up to the longest length."""

    settings: TextSettings
    ids: list[int] = field(default_factory=list)
    is_scored: list[bool] = field(default_factory=list)
    is_cut: bool = False  # whether an answer was truncated
    _last_piece: str = ""

    def append(self, text: str, is_scored: bool) -> None:
        capacity = self.settings.max_length - len(self.ids)
        ids = self.settings.leading_ids(text, after=self._last_piece) if capacity else []
        self.is_cut |= is_scored and (not capacity or len(ids) > capacity)
        self.ids += ids[:capacity]
        self.is_scored += [is_scored] * len(ids[:capacity])
        self.is_scored[:1] = [False] if self.ids else []  # nothing comes before the first token to predict it
        self._last_piece = text or self._last_piece


def _marked(text: str, number: int) -> str:
    return f"{START}{number}{NUMBER_END}{text}{END}"


def _texts_of(message: Message) -> dict[str, str]:
    """Return the message's texts by their keys, in the order in which templates write them."""
    texts = {key: message.get(key) for key in (*REASONING_KEYS, "content")}
    return {key: text for key, text in texts.items() if isinstance(text, str) and text.strip()}


def _texts_at_marks(rendered: str) -> dict[int, str]:
    """Return the rendered text that follows each message's opening mark or precedes its closing one."""
    parts = re.split(f"([{START}{END}])(\\d+){NUMBER_END}", rendered)
    texts, marks, positions = parts[::3], parts[1::3], parts[2::3]
    numbers: dict[int, set[int]] = {}
    for number, (mark, position) in enumerate(zip(marks, positions, strict=True)):
        numbers.setdefault(int(position), set()).add(number + 1 if mark == START else number)
    return {position: " ".join(texts[number] for number in sorted(own)) for position, own in numbers.items()}


class ChatEncoder:
    """Tokenizes conversations with a chat template, into training rows or into a prompt for generation."""

    def __init__(self, template: ChatTemplate, settings: TextSettings) -> None:
        self._template, self._settings = template, settings

    @cached_property
    def format(self) -> AnswerFormat:
        return answer_format(self._template, self._settings.loaded, self._settings.special("end"))

    @cached_property
    def _stop(self) -> str:
        """The spelling of the token that ends an answer."""
        stop = self._settings.loaded.added_tokens.get(-1 if self.format.stop is None else self.format.stop)
        if stop is None:
            raise InputError(
                "The chat template closes an answer with no special token, and the tokenizer has none that ends a "
                "text, so the model cannot learn to stop. Name a special token as eos_token in tokenizer_config.json."
            )
        return stop

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """Return the tokens after which the model is to write its next answer."""
        return self._settings.loaded.ids_after("", self._prompt(self._escaped(messages), datetime.now()))

    def training_rows(self, messages: Sequence[Message], learned: Sequence[int]) -> list[ChatRow]:
        """Return rows that score the messages at the positions `learned`, with the tokens that end them.

        That is one row, unless the template rewrites or drops earlier text as a conversation goes on.
        """
        messages = self._escaped(messages)
        for position in learned:
            content = messages[position]["content"]
            if self._stop in content:  # only an added token that is not special is left as it was
                raise InputError(f"An answer holds {self._stop!r}, at which the model would stop. Take it out.")
            if INDENTED.match(content):
                messages[position]["content"] = KEEP_INDENT + content
        text = self._render(messages)
        pieces = self._pieces(text, messages, learned, trim=False) or self._pieces(text, messages, learned, trim=True)
        if pieces is None:
            return list(self._rows_answer_by_answer(messages, learned))
        row = ChatRow(self._settings)
        for number, piece in enumerate(pieces):
            row.append(piece, is_scored=number % 2 == 1)
        return [row]

    def _escaped(self, value: Any) -> Any:
        """Return a copy of the messages in which a special token's spelling will be read as plain text."""
        if isinstance(value, str):
            return self._settings.loaded.escaped(value)
        if isinstance(value, dict):
            return {key: item if key == "role" else self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple) else value

    def _render(self, messages: Sequence[Message], awaits_answer: bool = False, now: datetime = TRAINING_DATE) -> str:
        return self._template.render(messages, awaits_answer, now).replace(KEEP_INDENT, "")

    def _pieces(self, text: str, messages: Sequence[Message], learned: Sequence[int], trim: bool) -> list[str] | None:
        """Split the conversation's `text` into context and answers, which alternate. It takes one more rendering.

        Return None unless the text has each message once, whole and in order, and each answer in the usual format.
        `trim` is a guess at whether the template trims the messages.
        """
        marked_messages, expected = [], []
        for position, message in enumerate(messages):
            texts = {key: own.strip() if trim else own for key, own in _texts_of(message).items()}
            marked_messages.append({**message, **{key: _marked(own, position) for key, own in texts.items()}})
            expected += [(str(position), own.replace(KEEP_INDENT, "")) for own in texts.values()]
        parts = MARKED_TEXT.split(self._render(marked_messages))
        gaps, positions, contents = parts[::3], parts[1::3], parts[2::3]
        del parts[1::3]
        if list(zip(positions, contents, strict=True)) != expected or "".join(parts) != text:
            return None

        # For each message, the template's text before it and after it, as their starts in `text` and their content.
        before: dict[int, tuple[int, str]] = {}
        after: dict[int, tuple[int, str]] = {}
        offset = 0
        for number, position in enumerate(map(int, positions)):
            before.setdefault(position, (offset, gaps[number]))
            offset += len(gaps[number]) + len(contents[number])
            after[position] = offset, gaps[number + 1]

        bounds, ending = [0], self.format.closing + self._stop
        for position in learned:
            (start, gap), (end, following) = before[position], after[position]
            follows_user = position - 1 in after and messages[position - 1]["role"] == "user"
            header = self.format.header if follows_user else gap.removesuffix(self.format.opening)
            if not gap.startswith(header) or not following.startswith(ending):
                return None
            bounds += [start + len(header), end + len(ending)]
        return [text[start:end] for start, end in zip(bounds, [*bounds[1:], len(text)], strict=True)]

    def _rows_answer_by_answer(self, messages: Sequence[Message], learned: Sequence[int]) -> Iterator[ChatRow]:
        """Put each answer after its own generation prompt. It joins the row before if that row starts its prompt."""
        row, row_text, rest = ChatRow(self._settings), "", ""
        for position in learned:
            prompt = self._prompt(messages[:position], TRAINING_DATE) if position else self._first_header()
            if not prompt.startswith(row_text):
                row.append(rest, is_scored=False)
                yield row
                row, row_text = ChatRow(self._settings), ""
            answer, rest = self._answer(messages[: position + 1], prompt)
            row.append(prompt[len(row_text) :], is_scored=False)
            has_room = len(row.ids) < self._settings.max_length
            row.append(answer, is_scored=True)
            row_text = prompt + answer
            if not has_room:  # nor will any later answer have
                break
        row.append(rest, is_scored=False)
        yield row

    def _first_header(self) -> str:
        """Return the text before an answer that opens its conversation. Few templates can render no message at all."""
        text = self._render([{"role": ASSISTANT, "content": START}])
        return text.partition(START)[0].removesuffix(self.format.opening)

    def _prompt(self, messages: Sequence[Message], now: datetime) -> str:
        """Return the generation prompt, and refuse if the template drops a message from it."""
        marked_messages = [
            {**message, "content": _marked(message["content"], position) + f"{position}{NUMBER_END}"}
            if "content" in _texts_of(message)
            else message
            for position, message in enumerate(messages)
        ]
        marked = self._render(marked_messages, awaits_answer=True, now=now)
        shown = _texts_at_marks(marked)
        prompt = self._render(messages, awaits_answer=True, now=now)
        for position, message in enumerate(messages):
            if "content" not in _texts_of(message):
                continue
            # Templates leave out the reasoning of earlier answers on purpose.
            is_kept = message["role"] == ASSISTANT or self._has(shown.get(position, ""), [message["content"]])
            if position not in shown or not is_kept:
                raise InputError(
                    f"The model's chat template drops the {message['role']} message {message['content'][:40]!r}, or a "
                    f"part of it. Move that text into a user message, or give {option('tokenizer')} another "
                    "template's folder."
                )
        return prompt

    def _answer(self, messages: Sequence[Message], prompt: str) -> tuple[str, str]:
        """Return what the model is to write after `prompt` for the last message, and what the template adds to that."""
        text, texts = self._render(messages), _texts_of(messages[-1])
        answer, stop, rest = text.removeprefix(prompt).partition(self._stop)
        thoughts = {own for key, own in texts.items() if key != "content"}  # some files repeat one under two keys
        is_whole = self._has(answer, [texts["content"], *sorted(thoughts)])
        if text.startswith(prompt) and stop and is_whole:
            return answer + stop, rest

        content = texts.pop("content").replace(KEEP_INDENT, "")
        if texts:
            raise InputError(
                f"The model's chat template drops an answer's {next(iter(texts))!r}. Put that text into the answer's "
                "content, or remove the key."
            )
        return self.format.completion(content) + self._stop, ""

    def _has(self, rendered: str, texts: Sequence[str]) -> bool:
        """Return whether `rendered` has all of a message's texts, but for white space and the template's keywords."""
        keywords = set(KEYWORD.findall(self._template.source))
        needed = Counter[str]()
        for text in sorted(texts, key=len, reverse=True):  # a short text may also be a part of a longer one
            text = text.replace(KEEP_INDENT, "").strip()
            spellings = (text, json.dumps(text, ensure_ascii=False)[1:-1])
            if found := next((spelling for spelling in spellings if spelling in rendered), None):
                rendered = rendered.replace(found, " ", 1)
            else:
                plain = KEYWORD.sub(lambda match: " " if match[1] in keywords else match[0], text)
                needed.update(re.findall(r"\w+", plain))
        return needed <= Counter(re.findall(r"\w+", rendered))
