"""A model's chat template, which turns a conversation into text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.template_sandbox import render_in_sandbox

Message = Mapping[str, Any]
ASSISTANT = "assistant"
TEMPLATE = "chat_template"
#: For prompts and completions, where a model has none of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}{% for each in messages %}"
    "{{ each.content }}{{ eos_token if each.role == 'assistant' else '\\n' }}{% endfor %}"
)
#: What a template that prints the date gets in training, so that the rows are the same on whichever day a run resumes.
TRAINING_DATE = datetime(2026, 1, 1)
#: Real templates take less than a hundredth of these limits.
SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.01
CHARACTERS, CHARACTERS_PER_CHARACTER = 10_000_000, 10


def _source_in(files: Mapping[str, bytes], own: Mapping[str, Any]) -> Any:
    """Return the template from the first of transformers' three places that has one."""
    if source := files.get(f"{TEMPLATE}.jinja", b"").decode("utf-8-sig"):
        return source.replace("\r\n", "\n")
    given = json.loads(files.get(f"{TEMPLATE}.json", b"{}")).get(TEMPLATE) or own.get(TEMPLATE)
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    return given.get("default") if isinstance(given, dict) else given


@dataclass
class ChatTemplate:
    """The source of a Jinja chat template, with the special tokens that it may refer to."""

    source: str
    tokens: dict[str, str] = field(default_factory=dict)  # such as bos_token, which a template may use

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

    def render(self, messages: Sequence[Message], awaits_answer: bool = False, now: datetime = TRAINING_DATE) -> str:
        """Return the conversation's text. It has all its special tokens, so the tokenizer must add none."""
        variables = self.tokens | {
            "messages": messages,
            "add_generation_prompt": awaits_answer,
            "tools": None,
            "documents": None,
            "strftime_now": now.strftime,
        }
        size = sum(len(value) for message in messages for value in message.values() if isinstance(value, str))
        seconds = SECONDS + SECONDS_PER_MESSAGE * len(messages)
        try:
            return render_in_sandbox(self.source, variables, seconds, CHARACTERS + CHARACTERS_PER_CHARACTER * size)
        except Exception as error:  # the template is a program of its own
            raise InputError(
                f"The model's chat template fails on this conversation: {str(error) or repr(error):.300}. Check the "
                f"roles of the messages, or give {option('tokenizer')} a folder with another template."
            ) from error
