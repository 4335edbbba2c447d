"""The TOML files of `--config`, which hold a run's options by the names of their flags."""

import json
import os
import tomllib
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from benday.base.errors import InputError
from benday.base.files import PathLike

#: A value that starts like this stands for an argument that TOML cannot hold, such as a function or a DataFrame.
PYTHON_OBJECT = "<given in Python: "


def read_config(path: PathLike) -> dict[str, Any]:
    """Return the file's options by their names in Python.

    A key may have dashes or underscores, and `no-checkpoint = true` means `checkpoint = false`.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"config is {path!r:.80}. Give the path of a TOML file.")
    subject = f"The config file {str(path)!r}"
    try:
        with open(path, "rb") as file:
            entries = tomllib.loads(file.read().decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{subject} cannot be read: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f'{subject} is not TOML: {error}. Write lines like epochs = 3 or task = "chat".') from error

    options: dict[str, Any] = {}
    for key, value in entries.items():
        name = key.replace("-", "_")
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name in options:
            raise InputError(f"{subject} sets {name} twice. Remove one of the lines.")
        options[name] = value
    return options


def require_repeatable(options: dict[str, Any]) -> dict[str, Any]:
    """Return options of a config file that are about to be used, unless one is a placeholder."""
    for name, value in options.items():
        if isinstance(value, str) and value.startswith(PYTHON_OBJECT):
            raise InputError(
                f"The config file is from a run that got its {name} as a Python object, which the file cannot hold. "
                f"Give {name} again, or delete that line."
            )
    return options


def config_value(value: object) -> Any:
    """Return an argument as a value that TOML can hold. Any other object becomes a placeholder that names it."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike | Real) for item in value):
        return [config_value(item) for item in value]
    if isinstance(value, dict) and all(isinstance(item, str | Real) for item in value.values()):
        return {str(key): config_value(item) for key, item in value.items()}
    return python_object(getattr(value, "__name__", type(value).__name__))


def python_object(description: str) -> str:
    """Return the placeholder for an argument that a config file cannot hold."""
    return f"{PYTHON_OBJECT}{description}>"


def format_config(options: Mapping[str, Any]) -> str:
    """Return the TOML text of options whose values come from `config_value`."""
    return "".join(f"{name.replace('_', '-')} = {_format_value(value)}\n" for name, value in options.items())


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_format_value(key)} = {_format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)  # TOML spells strings, integers and booleans as JSON does
