"""Turns conversations into token ids, so that each answer is learned after the tokens that generation will give."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.answer_format import THOUGHT_END, THOUGHT_START, AnswerFormat, answer_format
from benday.data.chat.marks import (
    KEEP_INDENT,
    START,
    MessageFinder,
    Placement,
    called_names,
    has_texts,
    shown_contents,
    texts_of,
)
from benday.data.chat.messages import LEADING_THOUGHT, REASONING_KEYS, TOOL, calls_of
from benday.data.chat.template import ASSISTANT, IMAGE, TRAINING_DATE, ChatTemplate, Message, Tool
from benday.data.chat.template_arguments import ARGUMENTS
from benday.data.chat.template_support import TemplateSupport
from benday.data.processors.text import TextSettings

INDENTED = re.compile(r"[\r\n]*(\t|  )")


class ImageTexts(NamedTuple):
    """What a chat template writes for any image, and the text that replaces it for each of a conversation's images."""

    marker: str
    texts: Sequence[str]

    def expanded(self, text: str, after: int = 0) -> str:
        """Replace the markers of a text that follows so many images."""
        first, *others = text.split(self.marker)
        return first + "".join(own + rest for own, rest in zip(self.texts[after:], others, strict=False))


@dataclass
class ChatRow:
    """One training row, which grows piece by piece up to the longest length."""

    settings: TextSettings
    images: ImageTexts | None = None
    ids: list[int] = field(default_factory=list)
    is_scored: list[bool] = field(default_factory=list)
    is_cut: bool = False  # whether an answer was truncated
    _last_piece: str = ""
    _image_count: int = 0

    def append(self, text: str, is_scored: bool) -> None:
        if self.images:
            count = text.count(self.images.marker)
            text = self.images.expanded(text, after=self._image_count)
            self._image_count += count
        capacity = self.settings.max_length - len(self.ids)
        ids = self.settings.leading_ids(text, after=self._last_piece) if capacity else []
        self.is_cut |= is_scored and (not capacity or len(ids) > capacity)
        self.ids += ids[:capacity]
        self.is_scored += [is_scored] * len(ids[:capacity])
        self.is_scored[:1] = [False] if self.ids else []  # nothing comes before the first token to predict it
        self._last_piece = text or self._last_piece


def _reasoning_of(message: Message) -> str:
    """Return the reasoning that the message has beside its content, under whichever key the template reads."""
    return next((text for key, text in texts_of(message).items() if key != "content"), "")


def _has_thought(message: Message) -> bool:
    thought = LEADING_THOUGHT.match(message["content"] or "")
    return bool(_reasoning_of(message) or (thought and thought[1].strip()))


def _dropped(subject: str, remedy: str) -> InputError:
    return InputError(
        f"The model's chat template drops {subject}. {remedy}, or give {option('tokenizer')} another template's folder."
    )


class ChatEncoder:
    """Tokenizes conversations with a chat template, into training rows or into a prompt for generation.

    It takes messages as `read_message` returns them.
    """

    def __init__(self, template: ChatTemplate, settings: TextSettings) -> None:
        self._template, self._settings, self._support = template, settings, TemplateSupport(template)
        self._finder = MessageFinder()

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

    def prompt_ids(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), images: ImageTexts | None = None
    ) -> list[int]:
        """Return the tokens after which the model is to write its next answer."""
        messages, tools = self._support.adapted(self._escaped(messages)), self._escaped(tools)
        self._require_images_shown(messages, tools, images)
        prompt = self._prompt(messages, tools, datetime.now())
        return self._settings.loaded.ids_after("", images.expanded(prompt) if images else prompt)

    def training_rows(
        self,
        messages: Sequence[Message],
        learned: Sequence[int],
        tools: Sequence[Tool] = (),
        images: ImageTexts | None = None,
    ) -> list[ChatRow]:
        """Return rows that score the messages at the positions `learned`, with the tokens that end them.

        That is one row, unless the template rewrites or drops earlier text as a conversation goes on.
        """
        escaped, tools = self._escaped(messages), self._escaped(tools)
        for position in learned:
            self._require_no_stop(answer := escaped[position])
            if INDENTED.match(answer["content"]):
                answer["content"] = KEEP_INDENT + answer["content"]
        messages = self._support.adapted(escaped)
        self._require_images_shown(messages, tools, images)
        pieces = None if images else self._pieces(messages, learned, tools)
        if pieces is None:
            return list(self._rows_answer_by_answer(messages, learned, tools, images))
        row = ChatRow(self._settings)
        for number, piece in enumerate(pieces):
            row.append(piece, is_scored=number % 2 == 1)
        return [row]

    def _require_images_shown(
        self, messages: Sequence[Message], tools: Sequence[Tool], images: ImageTexts | None
    ) -> None:
        count = sum((message.get("content") or "").count(IMAGE) for message in messages)
        if count and not images:
            raise InputError(
                "A message has an image, which only the task chat reads, and only for a model with a vision tower "
                "that Benday builds. Remove the image."
            )
        if images and not count == len(images.texts) == self._render(messages, tools).count(images.marker):
            raise _dropped("or adds an image", "Put each image into a user's message")

    def _escaped(self, value: Any) -> Any:
        """Return a copy of messages or tools in which a special token's spelling will be read as plain text."""
        if isinstance(value, str):
            return self._settings.loaded.escaped(value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple) else value

    def _require_no_stop(self, answer: Message) -> None:
        """Refuse an answer that spells its own end. Only an added token that is not special is left unescaped."""
        texts = [*texts_of(answer).values(), *(json.dumps(call, ensure_ascii=False) for call in calls_of(answer))]
        if any(self._stop in text for text in texts):
            raise InputError(f"An answer holds {self._stop!r}, at which the model would stop. Take it out.")

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        awaits_answer: bool = False,
        now: datetime = TRAINING_DATE,
    ) -> str:
        return self._template.render(messages, awaits_answer, now, tools).replace(KEEP_INDENT, "")

    def _has(self, rendered: str, texts: Sequence[str]) -> bool:
        return has_texts(rendered, texts, self._template.source)

    # The usual way, which renders a conversation once or twice, however long it is

    def _pieces(self, messages: Sequence[Message], learned: Sequence[int], tools: Sequence[Tool]) -> list[str] | None:
        """Split the conversation's text into context and answers, which alternate.

        Return None unless the text has everything once, whole and in order, and each answer in the usual format.
        """
        if tools and self._support.moves_tools:
            return None
        render = partial(self._render, tools=tools)
        text = render(messages)
        placed = self._finder.placements(render, messages, text)
        if not placed:
            return None
        bounds = [0]
        for position in learned:
            start, end = self._answer_start(messages, placed, position), self._answer_end(messages, placed, position)
            if start is None or end is None or start < bounds[-1]:
                return None
            bounds += [start, end]
        pieces = [text[start:end] for start, end in zip(bounds, [*bounds[1:], len(text)], strict=True)]
        return pieces if all(tool["function"]["name"] in pieces[0] for tool in tools) else None

    def _answer_start(self, messages: Sequence[Message], placed: dict[int, Placement], position: int) -> int | None:
        """Return where the generation prompt before an answer would end, if the text before it is such a prompt."""
        message, gap = messages[position], placed[position].before
        previous_role = messages[position - 1]["role"] if position - 1 in placed else None
        header: str | None
        if previous_role == "user":
            header = self.format.header
        elif previous_role == TOOL:
            header = self._support.header_after_result
        elif calls_of(message) or _reasoning_of(message):  # the gap also has the start of those
            return None
        else:
            header = gap.removesuffix(self.format.opening)
        if header is None or not gap.startswith(header):
            return None
        if header.rstrip().endswith(THOUGHT_END) and _has_thought(message):
            return None
        return placed[position].start - len(gap) + len(header)

    def _answer_end(self, messages: Sequence[Message], placed: dict[int, Placement], position: int) -> int | None:
        """Return where the token that ends an answer ends, if it is where it should be."""
        _, _, end, gap = placed[position]
        if not calls_of(messages[position]):
            ending = self.format.closing + self._stop
            return end + len(ending) if gap.startswith(ending) else None
        arguments, stop, _ = gap.partition(self._stop)
        gap_has_other_messages = position + 1 < len(messages) and position + 1 not in placed
        return end + len(arguments) + len(stop) if stop and not gap_has_other_messages else None

    # The way that works for any template, and renders each answer's own prompt

    def _rows_answer_by_answer(
        self, messages: Sequence[Message], learned: Sequence[int], tools: Sequence[Tool], images: ImageTexts | None
    ) -> Iterator[ChatRow]:
        """Put each answer after its own generation prompt. It joins the row before if that row starts its prompt."""
        row, row_text, rest = ChatRow(self._settings, images), "", ""
        for position in learned:
            prompt = self._prompt(messages[:position], tools, TRAINING_DATE) if position else self._first_header(tools)
            if not prompt.startswith(row_text):
                row.append(rest, is_scored=False)
                yield row
                row, row_text = ChatRow(self._settings, images), ""
            answer, rest = self._answer(messages[: position + 1], tools, prompt)
            row.append(prompt[len(row_text) :], is_scored=False)
            has_room = len(row.ids) < self._settings.max_length
            row.append(answer, is_scored=True)
            row_text = prompt + answer
            if not has_room:  # nor will any later answer have
                break
        row.append(rest, is_scored=False)
        yield row

    def _first_header(self, tools: Sequence[Tool]) -> str:
        """Return the text before an answer that opens its conversation. Few templates can render no message at all."""
        text = self._render([{"role": ASSISTANT, "content": START}], tools)
        return text.partition(START)[0].removesuffix(self.format.opening)

    def _prompt(self, messages: Sequence[Message], tools: Sequence[Tool], now: datetime) -> str:
        """Return the generation prompt, and refuse if the template drops a message, a tool or a call from it."""
        render = partial(self._render, tools=tools, awaits_answer=True, now=now)
        prompt, shown = render(messages), shown_contents(render, messages)
        for position, message in enumerate(messages):
            if "content" not in texts_of(message):
                continue
            # Templates leave out the reasoning of earlier answers on purpose.
            is_kept = message["role"] == ASSISTANT or self._has(shown.get(position, ""), [message["content"]])
            if position not in shown or not is_kept:
                subject = f"the {message['role']} message {message['content'][:40]!r}, or a part of it"
                raise _dropped(subject, "Move that text into a user message")
        names = [tool["function"]["name"] for tool in tools]
        names += [name for message in messages for name in called_names(message)]
        if not self._has(prompt, names):
            raise _dropped("a tool or a tool call of this conversation", "Remove the row")
        return prompt

    def _answer(self, messages: Sequence[Message], tools: Sequence[Tool], prompt: str) -> tuple[str, str]:
        """Return what the model is to write after `prompt` for the last message, and what the template adds to that."""
        message = messages[-1]
        if prompt.rstrip().endswith(THOUGHT_END) and _has_thought(message):
            raise InputError(
                "An answer has reasoning, and the chat template has thinking turned off. Set enable_thinking to true "
                f"with {option(ARGUMENTS)}, or take the reasoning out."
            )
        text = self._render(messages, tools)
        if text.startswith(prompt) and (answer := self._whole_answer(text.removeprefix(prompt), message)):
            return answer, text[len(prompt) + len(answer) :]

        # The finished conversation does not go on from the prompt, so the answer is put together from its parts.
        thought = ""
        if reasoning := _reasoning_of(message):
            if self._support.reasoning_key and THOUGHT_END not in self._template.source:
                raise _dropped("an answer's reasoning", "Put that text into the answer's content")
            thought = f"{THOUGHT_START}\n{reasoning.strip()}\n{THOUGHT_END}\n\n"
        if calls_of(message):
            return self._calling_answer(message, tools, prompt, thought), ""
        completion = self.format.completion(prompt, thought + message["content"].replace(KEEP_INDENT, ""))
        return completion + self.format.closing + self._stop, ""

    def _whole_answer(self, text: str, message: Message) -> str | None:
        """Return the start of `text` up to the token that ends the answer, if that has all of the message."""
        answer, stop, _ = text.partition(self._stop)
        if not stop and calls_of(message):  # some templates end a call with a token of its own
            answer, tokenizer = answer.rstrip(), self._settings.loaded
            has_own_end = answer.endswith(tuple(tokenizer.added_tokens[token] for token in tokenizer.special_ids))
            stop = "" if has_own_end else self._stop
        elif not stop and _reasoning_of(message) and answer.endswith(message["content"].strip()):
            stop = self._stop  # the template closes an answer with nothing
        elif not stop:
            return None
        return answer + stop if self._has(answer, [*texts_of(message).values(), *called_names(message)]) else None

    def _calling_answer(self, message: Message, tools: Sequence[Tool], prompt: str, thought: str) -> str:
        """Return an answer with tool calls, as the template writes it after a question of its own."""
        message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        text = self._render([{"role": "user", "content": START}, message], tools).partition(START)[2]
        lead, header = self.format.lead, self.format.header
        if text.startswith(lead) and (answer := self._whole_answer(text.removeprefix(lead), message)):
            return self.format.completion(prompt, thought + answer)
        if text.startswith(header) and (answer := self._whole_answer(text.removeprefix(header), message)):
            return thought + answer
        raise _dropped(
            "the text or a tool call of an answer that has calls", "Give each answer either a text or a single call"
        )
