"""A model's chat template, which turns a conversation into text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.template_sandbox import render_in_sandbox

Message = Mapping[str, Any]
#: The JSON schema of a function that the assistant may call, in OpenAI's form.
Tool = Mapping[str, Any]
ASSISTANT = "assistant"
#: It stands for an image in a message's text. Unicode keeps it for a program's own use.
IMAGE = "\ufdd5"
TEMPLATE = "chat_template"
TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"
#: For prompts and completions, where a model has none of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}{% for each in messages %}"
    "{{ each.content }}{{ eos_token if each.role == 'assistant' else '\\n' }}{% endfor %}"
)
#: What a template that prints the date gets in training, so that the rows are the same on whichever day a run resumes.
TRAINING_DATE = datetime(2026, 1, 1)
TRIAL_TEXT = "Trial text"
#: Real templates take less than a hundredth of these limits.
SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.01
CHARACTERS, CHARACTERS_PER_CHARACTER = 10_000_000, 10


def _text_of(content: bytes) -> str:
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def _sources_in(files: Mapping[str, bytes], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the templates by their names, from the first of transformers' three places that has any."""
    if source := _text_of(files.get(f"{TEMPLATE}.jinja", b"")):
        return {"default": source, "tool_use": _text_of(files.get(TOOL_USE_FILE, b""))}
    given = json.loads(files.get(f"{TEMPLATE}.json", b"{}")).get(TEMPLATE) or own.get(TEMPLATE)
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return given if isinstance(given, dict) else {"default": given}


def _source_in(files: Mapping[str, bytes], own: Mapping[str, Any]) -> Any:
    """Return the model's template. If it has a second one for conversations with tools, the two become one."""
    sources = _sources_in(files, own)
    if not sources.get("default") or not sources.get("tool_use"):
        return sources.get("default")
    # Jinja leaves out a line break at the end of a template, and one after a tag.
    default, tool_use = (sources[name].removesuffix("\n") for name in ("default", "tool_use"))
    return "{% if tools %}\n" + tool_use + "{% else %}\n" + default + "{% endif %}"


def _with_parts(message: Message) -> Message:
    """Return the message with its content as a list of texts and images, as transformers' processors take it."""
    if not isinstance(content := message.get("content"), str):
        return message
    pieces = list(filter(None, re.split(f"({IMAGE})", content))) or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}


def has_images(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and IMAGE in content


@dataclass
class ChatTemplate:
    """The source of a Jinja chat template, with the special tokens that it may refer to."""

    source: str
    #: The variables that it gets beside a conversation: bos_token and the like, and a row's own template arguments.
    tokens: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def among(files: Mapping[str, bytes], own: Mapping[str, Any]) -> "ChatTemplate | None":
        """Read the template from a tokenizer's files and its `own` settings, if they have one."""
        remedy = f"Write it to {TEMPLATE}.jinja in UTF-8, or give {option('tokenizer')} a folder that has a sound one."
        try:
            source = _source_in(files, own)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InputError(f"The model's chat template cannot be read: {error}. {remedy}") from error
        if not source:
            return None
        if not isinstance(source, str):
            raise InputError(f"The model's chat template is {source!r:.60}, which is not a text. {remedy}")
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in own.items()}
        tokens = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
        return ChatTemplate(source, tokens)

    def render(
        self,
        messages: Sequence[Message],
        awaits_answer: bool = False,
        now: datetime = TRAINING_DATE,
        tools: Sequence[Tool] = (),
    ) -> str:
        """Return the conversation's text. It has all its special tokens, so the tokenizer must add none."""
        size = sum(len(value) for message in messages for value in message.values() if isinstance(value, str))
        messages = [_with_parts(own) if self._needs_parts or has_images(own) else own for own in messages]
        return self._rendered(messages, awaits_answer, now, tools, size)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it shows a message's text only from a list of parts, as some templates for images do."""

        def shows(message: Message) -> bool:
            try:
                return TRIAL_TEXT in self._rendered([message], False, TRAINING_DATE, (), len(TRIAL_TEXT))
            except InputError:
                return False

        message = {"role": "user", "content": TRIAL_TEXT}
        return "image" in self.source and not shows(message) and shows(_with_parts(message))

    def _rendered(
        self, messages: Sequence[Message], awaits_answer: bool, now: datetime, tools: Sequence[Tool], size: int
    ) -> str:
        """Run the template, within limits that grow with the `size` of the messages in characters."""
        variables = {
            "documents": None,
            **self.tokens,
            "messages": messages,
            "add_generation_prompt": awaits_answer,
            "tools": list(tools) or None,
            "strftime_now": now.strftime,
        }
        seconds = SECONDS + SECONDS_PER_MESSAGE * len(messages)
        try:
            return render_in_sandbox(self.source, variables, seconds, CHARACTERS + CHARACTERS_PER_CHARACTER * size)
        except Exception as error:  # the template is a program of its own
            raise InputError(
                f"The model's chat template fails on this conversation: {str(error) or repr(error):.300}. Check the "
                f"roles of the messages, or give {option('tokenizer')} a folder with another template."
            ) from error
