"""The `benday` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from benday.base.errors import Error
from benday.cli.cache import cache
from benday.cli.demo import demo
from benday.cli.groups import Command, with_groups
from benday.cli.inspect import inspect
from benday.cli.plan import plan
from benday.cli.run import run
from benday.cli.terminal import notices, say
from benday.cli.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train, run, inspect, plan, cache, demo):
    app.command(cls=Command)(with_groups(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"benday {version('benday')}")
        raise typer.Exit


@app.callback()
def benday(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train and fine-tune ONNX models on this machine's CPU. Start with `benday demo`."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="benday")
    except Error as error:
        notices.quiet = False
        say(f"error: {error}")
        sys.exit(2)
