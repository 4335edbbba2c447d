"""Reads tools and tool calls into the form that transformers' chat templates take. An error's subject is the cell."""

import json
import math
from typing import Any

from benday.base.errors import InputError
from benday.data.tables.table import valid_unicode


def is_missing(value: Any) -> bool:
    """Return whether the value is null, or the NaN that pandas writes for null."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def _cleaned(value: Any, keep_nulls: bool) -> Any:
    if isinstance(value, dict):
        entries = ((key, item) for key, item in value.items() if keep_nulls or not is_missing(item))
        return {valid_unicode(key): _cleaned(item, keep_nulls) for key, item in entries}
    if isinstance(value, list):
        return [_cleaned(item, keep_nulls) for item in value]
    return valid_unicode(value) if isinstance(value, str) else value


def json_value(given: Any, subject: str) -> Any:
    """Return a value that a file holds as JSON text or as itself.

    Arrow gives every object of a column the keys of all the others, with nulls. So only in a text is a null meant.
    """
    try:
        if isinstance(given, str):
            return _cleaned(json.loads(given), keep_nulls=True)
        return _cleaned(given, keep_nulls=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"has {subject} that cannot be read as JSON ({error}). Fix or remove the row") from error


def _items(given: Any, subject: str) -> list[Any]:
    """Return the entries of a list, or a single entry as a list. The list or each entry may be JSON text."""
    value = json_value(given, subject) if isinstance(given, str) else given
    if value is None:
        return []
    items = value if isinstance(value, list) else [value]
    if isinstance(given, str):
        return [json_value(item, subject) if isinstance(item, str) else item for item in items]
    return [json_value(item, subject) for item in items]


def _function_in(entry: Any, subject: str) -> dict[str, Any]:
    """Return the part of a tool or of a call that has the function's name. Older forms have no object around it."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise InputError(f"has {subject} without a function's name: {entry!r:.80}. Fix or remove the row")
    return function


def read_tools(given: Any) -> list[dict[str, Any]]:
    """Return each tool as {"type": "function", "function": {"name": ...}}."""
    tools = []
    for entry in _items(given, "a tool"):
        function = _function_in(entry, "a tool")
        if function is entry:
            function = {key: value for key, value in entry.items() if (key, value) != ("type", "function")}
        tools.append({"type": "function", "function": function})
    return tools


def _arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    other_keys = function.keys() - {"name", "arguments", "parameters", "id", "type", "index"}
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None and other_keys:
        raise InputError(f"has a tool call with {min(other_keys)!r} and no 'arguments'. Give its arguments that key")
    if isinstance(arguments, str):
        arguments = json_value(arguments, "a tool call's arguments") if arguments.strip() else None
    if not isinstance(arguments, dict | None):
        raise InputError(f"has a tool call whose arguments are {arguments!r:.60}. Write them as a JSON object")
    return arguments or {}


def read_calls(given: Any) -> list[dict[str, Any]]:
    """Return each call as {"type": "function", "function": {"name": ..., "arguments": {...}}}, with its id if any."""
    calls = []
    for entry in _items(given, "a tool call"):
        function = _function_in(entry, "a tool call")
        call = {"type": "function", "function": {"name": function["name"], "arguments": _arguments_of(function)}}
        calls.append({"id": str(entry["id"]), **call} if entry.get("id") else call)
    return calls
