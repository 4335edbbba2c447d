"""Arguments of a chat template, such as enable_thinking.

They are written into the template's source, so that every program which reads the tuned model's template follows them.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from benday.base.errors import InputError, suggest
from benday.base.options import option
from benday.data.chat.template import ChatTemplate
from benday.data.chat.template_sandbox import variables_read

Arguments = Mapping[str, Any]
ARGUMENTS = "chat_template_kwargs"
#: The variables that come from the conversation.
RESERVED = ("messages", "tools", "add_generation_prompt", "strftime_now")
COMMENT = "{# A template argument with which the model was tuned. #}"
ARGUMENT_LINE = re.compile(re.escape(COMMENT) + r"\{% set (\w+) = .* %\}\n")


def parsed_arguments(given: Arguments | str | None) -> dict[str, Any]:
    """Return the arguments that a user gave as a dict or as JSON."""
    if given is None:
        return {}
    try:
        arguments = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(
            f'{option(ARGUMENTS)} is {given!r:.80}. Give a JSON object, such as {{"enable_thinking": false}}.'
        )
    return arguments


def _without_lines(source: str, names: Collection[str]) -> str:
    return ARGUMENT_LINE.sub(lambda line: "" if line[1] in names else line[0], source)


def _require_read(source: str, arguments: Arguments) -> None:
    """Refuse an argument that would have no effect."""
    try:
        variables = variables_read(ARGUMENT_LINE.sub("", source))
    except Exception as error:  # the template is a program of its own
        raise InputError(f"The model's chat template cannot be read: {error}. Fix it.") from error
    for name, value in arguments.items():
        if name in RESERVED:
            raise InputError(f"The chat template gets {name!r} from each conversation. Take it out of {ARGUMENTS}.")
        if name not in variables:
            others = sorted(other for other in variables if other not in RESERVED and not other.endswith("_token"))
            hint = suggest(name, others) if others else "It takes no arguments."
            raise InputError(f"The model's chat template never reads {name!r}. Take it out of {ARGUMENTS}. {hint}")
        if isinstance(value, str) and value.casefold() in ("true", "false"):
            raise InputError(
                f"The template argument {name!r} is the text {value!r}, which a template does not take for "
                f"{value.casefold()}. Write it without quotes."
            )


def _literal(value: Any) -> str:
    """Write a JSON value in Jinja's syntax."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"A template argument holds {value}. Give a finite number.")
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def with_arguments(template: ChatTemplate, arguments: Arguments, varying: Collection[str] = ()) -> ChatTemplate:
    """Return a template that sets these arguments itself.

    Its caller can still choose those that are `varying`. The others are no mere defaults, since llama.cpp passes an
    enable_thinking of its own to every template.
    """
    if arguments:
        _require_read(template.source, arguments)
    lines = []
    for name, value in arguments.items():
        expression = f"({name} if {name} is defined else {_literal(value)})" if name in varying else _literal(value)
        lines.append(f"{COMMENT}{{% set {name} = {expression} %}}\n")
    return ChatTemplate("".join(lines) + _without_lines(template.source, {*arguments, *varying}), template.tokens)


def with_row_arguments(template: ChatTemplate, arguments: Arguments) -> ChatTemplate:
    """Return the template for a row with arguments of its own, which win over those in the source."""
    _require_read(template.source, arguments)
    return ChatTemplate(_without_lines(template.source, arguments), template.tokens | dict(arguments))
