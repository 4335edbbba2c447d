"""The `benday` command."""

import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from benday.base.errors import Error
from benday.base.platforms import set_up_output
from benday.cli.cache import cache
from benday.cli.commands import Command, with_groups
from benday.cli.demo import demo
from benday.cli.doctor import doctor
from benday.cli.evaluate import evaluate
from benday.cli.export import export
from benday.cli.export_c import export_c
from benday.cli.generate import generate
from benday.cli.inspect import inspect
from benday.cli.plan import plan
from benday.cli.run import run
from benday.cli.terminal import notices, say
from benday.cli.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train, evaluate, run, generate, export, inspect, plan, export_c, cache, doctor, demo):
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
    """Train and fine-tune pretrained models and ONNX models on a CPU or a GPU. Start with `benday demo`."""


def main() -> None:
    set_up_output()
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app(prog_name="benday")
    except Error as error:
        notices.quiet = False
        say(f"error: {error}")
        sys.exit(2)
    except MemoryError:
        notices.quiet = False
        say("error: The memory ran out. Free some, raise any ulimit, or use a smaller --batch-size or --max-length.")
        sys.exit(2)
