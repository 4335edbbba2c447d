"""A conversation as text, by the model's own template. Jinja's sandbox renders that, since it comes with the model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from benday.base.errors import InputError

Message = Mapping[str, Any]
TEMPLATE = "chat_template"
#: For prompts and completions, where a model has none of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}{% for each in messages %}"
    "{{ each.content }}{{ eos_token if each.role == 'assistant' else '\\n' }}{% endfor %}"
)


class _Generation(Extension):
    """Some templates mark the answers with {% generation %}, which changes no text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(4)
def _compiled(source: str) -> Template:
    extensions = [loopcontrols, _Generation]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _as_json
    return environment.from_string(
        source, {"raise_exception": _refuse, "strftime_now": lambda form: date.today().strftime(form)}
    )


@dataclass
class ChatTemplate:
    source: str
    tokens: dict[str, str] = field(default_factory=dict)  # such as bos_token, which a template may use

    @staticmethod
    def among(files: Mapping[str, bytes], own: Mapping[str, Any]) -> "ChatTemplate | None":
        """From a tokenizer's files and its `own` settings, if they have one."""
        given = json.loads(files.get(f"{TEMPLATE}.json", b"{}")).get(TEMPLATE) or own.get(TEMPLATE)
        if isinstance(given, list):
            given = next((each["template"] for each in given if each["name"] == "default"), None)
        source = files.get(f"{TEMPLATE}.jinja", b"").decode("utf-8-sig").replace("\r\n", "\n") or given
        named = {key: each.get("content") if isinstance(each, dict) else each for key, each in own.items()}
        tokens = {key: each for key, each in named.items() if key.endswith("_token") and isinstance(each, str)}
        return ChatTemplate(str(source), tokens) if source else None

    def render(self, messages: Sequence[Message], awaits_answer: bool = False) -> str:
        """With all its special tokens, so the tokenizer must add none."""
        try:
            return _compiled(self.source).render(
                self.tokens, messages=messages, add_generation_prompt=awaits_answer, tools=None, documents=None
            )
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InputError(
                f"The model's chat template fails on this conversation: {error}. Check its roles."
            ) from error
