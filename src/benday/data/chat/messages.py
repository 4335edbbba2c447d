"""Reads one message, in any of the usual forms, into the keys and roles that chat templates expect.

An error's subject is the cell that holds the message.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from benday.base.errors import InputError
from benday.data.chat.images import is_image_part, source_of
from benday.data.chat.template import ASSISTANT, IMAGE, Message
from benday.data.chat.tools import is_missing, json_value, read_calls
from benday.data.chat.verdicts import is_wanted
from benday.data.tables.table import valid_unicode

TOOL = "tool"
ROLES = ("system", "developer", "user", ASSISTANT, TOOL)
#: ShareGPT's names, and others.
ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), TOOL),
}
#: The text of a message in one of these roles is the assistant's tool calls, as JSON.
CALL_ROLES = ("function_call", "tool_call")
#: Where files and templates have an answer's reasoning, if not in its content. A message that was read has the first.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
REASONING = REASONING_KEYS[0]
#: The key under which a message that was read lists its images.
SOURCES = "image sources"
LEADING_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>")


def content_text(content: Any) -> str | None:
    """Return a message's text, which may be a list of parts, with `IMAGE` for each image. Other parts give None."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(is_image_part(part) or _is_text_part(part) for part in content):
        return None
    return "".join(IMAGE if is_image_part(part) else part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    has_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return has_text and part.get("type") in (None, "text", "input_text", "output_text")


def content_images(content: Any) -> list[Any]:
    """Return the source of each image among a message's parts, with None for one that only marks a place."""
    return [source_of(part) for part in content if is_image_part(part)] if isinstance(content, list) else []


def calls_of(message: Message) -> list[dict[str, Any]]:
    return message.get("tool_calls") or []


def _result_text(content: Any) -> Any:
    """Return a tool's result as JSON if it is data, and as it is if it is a text or a list of parts."""
    is_parts = isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in ("text", "image", "image_url") for part in content
    )
    if content is None or isinstance(content, str) or is_parts:
        return content
    return json.dumps(json_value(content, "a tool's result"), ensure_ascii=False)


def _take_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove the message's tool calls, and return them in the usual form."""
    listed, single = message.pop("tool_calls", None), message.pop("function_call", None)
    return read_calls(listed or single) if listed or single else []


def _take_reasoning(message: dict[str, Any]) -> str:
    """Remove the message's reasoning and return it. Some files repeat it under two keys."""
    texts = {}
    for key in REASONING_KEYS:
        value = message.pop(key, None)
        if isinstance(value, str) and value.strip():
            texts[value.strip()] = value
        elif value and isinstance(value, list | dict):
            raise InputError(f"has a message whose {key!r} is not a text. Write it as one, or remove the key")
    if len(texts) > 1:
        raise InputError(f"has a message with different texts under two of {REASONING_KEYS}. Keep one")
    return next(iter(texts.values()), "")


def _text_of(content: Any, message: Message) -> str:
    if (text := content_text(content)) is None:
        raise InputError("has a message with a part that is neither text nor an image. Remove the part or the row")
    has_skipped_part = isinstance(content, list) and not all(map(is_wanted, content))
    if has_skipped_part or message.get("train_detail"):
        raise InputError("marks parts of a message to learn, and one is learned whole or not at all. Remove the marks")
    return text


def read_message(given: Any) -> dict[str, Any]:
    """Return the message with a `role` and a `content` that is a text, and with any calls and reasoning."""
    entries = given.items() if isinstance(given, Mapping) else ()
    message = {key.casefold(): value for key, value in entries if not is_missing(value)}
    role = message.pop("role", None) or message.pop("from", None)
    role = role.strip().casefold() if isinstance(role, str) else None
    role = ROLE_ALIASES.get(role, role) if role else None
    content = message.pop("value", message.get("content"))
    calls, reasoning = _take_calls(message), _take_reasoning(message)
    if role in CALL_ROLES and content and not calls:
        if isinstance(content, str) and (thought := LEADING_THOUGHT.match(content)):
            reasoning, content = thought[1].strip(), content[thought.end() :]
        calls, content = read_calls(content), ""
    if role in CALL_ROLES:
        role = ASSISTANT
    elif role == TOOL:
        content = _result_text(content)
    if content is None and (calls or reasoning):
        content = ""

    if role is None or not isinstance(content, str | list):
        raise InputError(
            "is not a list of messages that each have a role and a content. Fix or remove the row, or, for an answer "
            "that is itself JSON, write that as a string"
        )
    if role not in ROLES:
        raise InputError(f"has the role {role!r}. Write system, user, assistant or tool")
    if role != ASSISTANT and (calls or reasoning):
        raise InputError(f"has a {role} message with a tool call or reasoning. Move that to the assistant's message")
    text = _text_of(content, message)
    message |= {"role": role, "content": text}
    if calls:
        message["tool_calls"] = calls
    if images := content_images(content):
        if role == ASSISTANT:
            raise InputError("has an image in an answer, which a model cannot write. Move it to the user's message")
        message[SOURCES] = images
    is_repeated = "</think>" in text and reasoning.strip() in text.partition("</think>")[0]
    if reasoning and not is_repeated:
        message[REASONING] = reasoning
    return {key: valid_unicode(value) if isinstance(value, str) else value for key, value in message.items()}
