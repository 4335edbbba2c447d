"""The reference of the command line, from the commands' own definitions."""

import inspect
from enum import Enum
from pathlib import Path
from typing import get_args

import typer
from formatting import code, prose, table
from typer.core import TyperArgument

from benday.cli import app
from benday.cli.options import Section


def all_commands():
    return typer.main.get_command(app).commands


def flag_help(command_name):
    """Return the first flag and the help of each option of a command, by the name of its Python argument."""
    options = (param for param in all_commands()[command_name].params if not isinstance(param, TyperArgument))
    return {option.opts[0].lstrip("-").replace("-", "_"): (option.opts[0], option.help) for option in options}


def _types_in(annotation):
    """Return the classes in an annotation such as `Annotated[list[Path] | None, ...]`."""
    inner = [found for argument in get_args(annotation) for found in _types_in(argument)]
    return inner or ([annotation] if inspect.isclass(annotation) else [])


def _values(option, annotation):
    """Return what follows the flag: its choices, or a word for its value."""
    kind = _types_in(annotation)[0]
    if kind is bool:
        return ""
    if issubclass(kind, Enum):
        return code(choice.value for choice in kind)
    metavar = option.metavar or {int: "N", float: "NUMBER", Path: "PATH"}.get(kind, "TEXT")
    return code((metavar[1:-1] if metavar.startswith("[") else metavar).split("|"))


def _meaning(option, default):
    text = prose(option.help)
    if default is inspect.Parameter.empty:
        return f"{text} Required."
    if default is True:
        return f"{text} It is on by default."
    if default is None or default is False or "Default:" in text:
        return text
    return f"{text} Default: {default}."


def _section(name, command):
    summary, _, examples = inspect.cleandoc(command.help).partition("\b\n")
    arguments = [param for param in command.params if isinstance(param, TyperArgument)]
    names = {param: param.metavar or param.name.upper() for param in arguments}
    usage = " ".join(name if param.required else f"[{name}]" for param, name in names.items())
    parts = [f"## benday {name}", summary.strip(), f"Usage: `{' '.join(f'benday {name} {usage} [OPTIONS]'.split())}`"]
    if examples:
        parts.append(f"```sh\n{examples.strip()}\n```")
    if arguments:
        parts.append(table(["Argument", "Meaning"], [[f"`{names[param]}`", prose(param.help)] for param in arguments]))
    function = next(
        found.callback for found in app.registered_commands if found.callback.__name__ == name.replace("-", "_")
    )
    declared = inspect.signature(function).parameters
    for section in (None, *Section):
        rows = [
            [
                code(option.opts + option.secondary_opts),
                _values(option, declared[option.name].annotation),
                _meaning(option, declared[option.name].default),
            ]
            for option in command.params
            if option not in arguments and option.rich_help_panel == section
        ]
        if rows:
            parts.append(table([section or "Option", "Value", "Meaning"], rows))
    return "\n\n".join(parts)


def commands():
    return "\n\n".join(_section(name, command) for name, command in all_commands().items())
