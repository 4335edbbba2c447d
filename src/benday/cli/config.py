"""`--config`, whose file supplies the options that the command line leaves out."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from benday.base.config_files import PYTHON_OBJECT, read_config, require_repeatable
from benday.base.errors import InputError, suggest


def _use_as_defaults(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's options the command's defaults, which are then checked as if they had been typed."""
    if path is None:
        return None
    parameters = {_name_in_python(parameter): parameter for parameter in context.command.params}
    del parameters["config"]
    options = read_config(path)
    if isinstance(options.get("checkpoint"), bool):
        options["no_checkpoint"] = not options.pop("checkpoint")
    for name in options.keys() - parameters.keys():
        require_repeatable({name: options[name]})  # run.toml has such keys for what only Python takes
        key, flags = name.replace("_", "-"), [known.replace("_", "-") for known in parameters]
        raise InputError(f"The config file {str(path)!r} sets {key}, which is no option. {suggest(key, flags)}")
    context.default_map = {
        str(parameters[name].name): _default_for(parameters[name], name, value) for name, value in options.items()
    }
    return path


def data_in_config(context: typer.Context) -> list[str]:
    """Return the data that the config file names. Typer's defaults do not reach a list of arguments in all versions."""
    data = (context.default_map or {}).get("data")
    if not data:
        raise InputError("The argument DATA is missing. Name the data after the model: benday train MODEL DATA.")
    return list(data() if callable(data) else data)


def _default_for(parameter: Any, name: str, value: object) -> object:
    """Return a config file's value as the text, or the list of texts, that the command line would have."""
    if isinstance(value, str) and value.startswith(PYTHON_OBJECT):
        # Typer calls a default that is a function, and only if the command line lacks that option.
        return partial(require_repeatable, {name: value})
    if parameter.multiple or parameter.nargs == -1:
        return [_as_typed(item) for item in (value if isinstance(value, list) else [value])]
    if isinstance(value, list):
        raise InputError(f"The config file sets {name.replace('_', '-')} to a list. Give one value.")
    return _as_typed(value)


def _name_in_python(parameter: Any) -> str:
    """Return the name that `prepare` or `finetune` has for a flag or an argument of the command."""
    name: str = max(parameter.opts, key=len)
    return name.lstrip("-").replace("-", "_")


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml",
        is_eager=True,
        callback=_use_as_defaults,
        help="Take options from this file, by the names of their flags. The command line wins.",
    ),
]
