"""Options and terminal output that the commands share. Only results go to standard output."""

import json
import math
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Names in models and files are text, never markup.
notices = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class BatchNormChoice(StrEnum):
    file = "file"
    train = "train"
    frozen = "frozen"


ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Repair = Annotated[bool, typer.Option(help="Undo what exporters do to tied and equal weights.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the cores that this process may use.")]
Seed = Annotated[int, typer.Option(min=0, help="Decides the shuffling and the dropout masks.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows per batch. Default: 32, or what the model fixes.")]
Trainable = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Train only these, such as 'head.*'. May be repeated.")
]
Frozen = Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Do not train these. May be repeated.")]
BatchNorm = Annotated[
    BatchNormChoice,
    typer.Option(help="Use the batch's statistics (train), the stored ones (frozen), or follow the file."),
]


def printable(text: object) -> str:
    """With control characters made visible, so that a name cannot drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in str(text))


def say(message: object) -> None:
    notices.print(printable(message))


def print_json(result: Any) -> None:
    def finite(value: Any) -> Any:  # JSON has no NaN
        if isinstance(value, dict):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [finite(each) for each in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(result), indent=2))


def progress_bar() -> Progress:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
    )
    title = TextColumn("{task.description}", markup=False)
    return Progress(title, *columns, TextColumn("left"), console=notices, transient=True, refresh_per_second=4)
