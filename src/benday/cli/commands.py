"""What all commands add to Typer: groups of options as one argument, and help in sections."""

import inspect
from collections.abc import Callable
from copy import copy
from dataclasses import is_dataclass
from functools import wraps
from itertools import takewhile
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

from benday.base.errors import InputError
from benday.base.options import TRANSFORMERS_NAMES, naming_flags
from benday.base.progress import showing
from benday.cli.options import Section


class Command(TyperCommand):
    """A command that refuses a single-valued option which is given twice with different values.

    Its help lists the common options first, and then the others by their `Section`.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        sections |= {section: [] for section in Section}
        for parameter in self.get_params(ctx):
            title = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "rich_help_panel", None) or title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def _refuse_names_of_transformers(self, args: list[str]) -> None:
        """Name Benday's own flag for one that is spelled as in transformers."""
        own_flags = {flag for parameter in self.params for flag in parameter.opts}
        for flag in takewhile(lambda word: word != "--", (word.partition("=")[0] for word in args)):
            name = TRANSFORMERS_NAMES.get(flag[2:].replace("-", "_"), "") if flag.startswith("--") else ""
            if name and (own := f"--{name.replace('_', '-')}") in own_flags:
                raise InputError(f"There is no option {flag}. Benday's nearest is {own}.")

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments.

        The parser keeps the last value of a repeated option, so a twin in which all may repeat looks first.
        """
        self._refuse_names_of_transformers(args)
        twin = copy(self)
        twin.params = list(map(copy, self.params))
        single = [param for param in twin.params if isinstance(param, TyperOption) and not param.multiple]
        for option in single:
            option.multiple = True
        given = twin.make_parser(ctx).parse_args(list(args))[0]
        for option in single:
            if len(values := set(given.get(option.name or "") or ())) > 1:
                name = "/".join(option.opts + option.secondary_opts)
                raise InputError(f"{name} takes one value, and is given {sorted(values)}. Choose one.")
        return super().parse_args(ctx, args)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that each of its dataclass arguments is spelled out as its fields.

    Typer reads options from a signature.
    """
    parameters = inspect.signature(command).parameters
    groups = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    @wraps(command, assigned=("__name__", "__doc__"))
    def spelled_out(**given: Any) -> None:
        with naming_flags(), showing():
            for name, group in groups.items():
                own = {member: given.pop(member) for member in members[name]}
                given[name] = group(**own)  # type: ignore[operator]
            command(**given)

    flat = [parameter for name, own in parameters.items() for parameter in members.get(name, {name: own}).values()]
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    vars(spelled_out)["__signature__"] = inspect.Signature(flat)
    spelled_out.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return spelled_out
