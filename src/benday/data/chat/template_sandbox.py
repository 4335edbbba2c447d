"""Runs a Jinja template that came with a model, with limits on its time and on the size of what it builds."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SOURCE_LENGTH = 300_000
MAX_INTEGER_BITS = 1024


class LimitError(TemplateError):
    """A template has used up its time, or has built something too large."""


@dataclass(frozen=True)
class _Limits:
    deadline: float  # in this thread's processor time, which a busy or sleeping machine does not use up
    length: int  # of any string or list


_limits: ContextVar[_Limits] = ContextVar("limits")


def _check_time() -> None:
    if time.thread_time() > _limits.get().deadline:
        raise LimitError("it does not come to an end")


def _check_length(length: int) -> None:
    if length > _limits.get().length:
        raise LimitError("it builds a text or a list that is far too long")


# These filters take the context so that Jinja does not evaluate them while it compiles, when no limits are set.
@pass_context
def _timed(_context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


@pass_context
def _sized(_context: Context, value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


@pass_context
def _sized_argument(context: Context, value: Any) -> Any:
    """Check the size of a call's argument. A number counts too, since it may be a width, as in `center` or `ljust`."""
    if isinstance(value, int):
        _check_length(value)
    return _sized(context, value)


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _AddChecks(NodeTransformer):
    """Passes each loop's items, each joined text and each call's arguments through the filters above."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_timed")  # type: ignore[arg-type]
        if isinstance(node, nodes.Call | nodes.Filter):
            node.args = [_filtered(argument, "_sized_argument") for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = _filtered(keyword.value, "_sized_argument")
        if isinstance(node, nodes.Add | nodes.Concat | nodes.Filter):
            return _filtered(node, "_sized")
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also checks the time limit at each call and the size of products and powers."""

    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return _sized(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise TemplateError("it computes a number that is far too large")
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(count, int):
                _check_length(len(repeated) * count)
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """Some templates mark the answers with {% generation %}, which changes no text."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialize the value as JSON. Jinja's own `tojson` filter would escape it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> _Sandbox:
    extensions = [loopcontrols, _GenerationTag]
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=_sized)
    environment.filters |= {"tojson": _to_json, "_timed": _timed, "_sized": _sized, "_sized_argument": _sized_argument}
    environment.globals["raise_exception"] = _raise_exception
    del environment.globals["lipsum"]  # its loops are Python's, which no limit reaches
    return environment


def _checked_tree(source: str, environment: _Sandbox) -> nodes.Template:
    if len(source) > MAX_SOURCE_LENGTH:
        raise TemplateError(f"it has {len(source):,} characters, and may have {MAX_SOURCE_LENGTH:,}")
    tree: nodes.Template = _AddChecks().visit(environment.parse(source))
    tree.set_environment(environment)
    return tree


@lru_cache(8)
def _compiled(source: str) -> Template:
    environment = _environment()
    template = environment.from_string(_checked_tree(source, environment))
    template.globals = dict(template.globals)  # each rendering copies them, which is slow for Jinja's chain of maps
    return template


@lru_cache(8)
def variables_read(source: str) -> frozenset[str]:
    """Return the names that the template may take from its caller. A damaged template may raise any exception."""
    return frozenset(meta.find_undeclared_variables(_checked_tree(source, _environment())))


def render_in_sandbox(source: str, variables: Mapping[str, Any], seconds: float, max_length: int) -> str:
    """Render the template as transformers would. A template is a program, so this may raise any exception."""
    template = _compiled(source)
    _limits.set(_Limits(time.thread_time() + seconds, max_length))
    pieces, length = [], 0
    for piece in template.generate(variables):
        length += len(piece)
        _check_length(length)
        pieces.append(piece)
    return "".join(pieces)
