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
    context.default_map = {}
    for name, value in options.items():
        subject = f"The config file {str(path)!r} sets {name.replace('_', '-')}"
        if name not in parameters:
            require_repeatable({name: value})
            flags = [known.replace("_", "-") for known in parameters]
            raise InputError(f"{subject}, which is no option. {suggest(name.replace('_', '-'), flags)}")
        parameter = parameters[name]
        if isinstance(value, str) and value.startswith(PYTHON_OBJECT):
            # Typer calls a function that it has as a default, and only if the command line lacks that option.
            context.default_map[str(parameter.name)] = partial(require_repeatable, {name: value})
        elif parameter.multiple or parameter.nargs == -1:
            context.default_map[str(parameter.name)] = list(
                map(_as_typed, value if isinstance(value, list) else [value])
            )
        elif isinstance(value, list):
            raise InputError(f"{subject} to a list. Give one value.")
        else:
            context.default_map[str(parameter.name)] = _as_typed(value)
    return path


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
