"""Single options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class PrecisionChoice(StrEnum):
    """The values of --precision."""

    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def repeatable(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} May be repeated.")


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An ONNX file, the folder of a pretrained model or an adapter, or hf://OWNER/REPO[@REVISION][/PATH].",
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Repair = Annotated[bool, typer.Option(help="Undo what exporters do to tied and equal weights.")]
Device = Annotated[str, typer.Option(metavar="cpu|cuda[:N]", help="Where to run: this CPU, or an NVIDIA card.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the cores that this process may use.")]
Seed = Annotated[int, typer.Option(min=0, help="Decides the shuffling and the dropout masks.")]
BatchSize = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Rows per batch. Default: what the model fixes, or the task's, or 32.",
    ),
]
Trainable = Annotated[list[str] | None, repeatable("GLOB", "Train only these, such as 'head.*'.")]
Frozen = Annotated[list[str] | None, repeatable("GLOB", "Do not train these.")]
Outputs = Annotated[list[str] | None, repeatable("TENSOR", "A tensor to return.")]
Precision = Annotated[PrecisionChoice, typer.Option(help="The type in which activations and their gradients are kept.")]
Text = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="The column of text; twice for a pair. Default: text.")
]
Label = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Repeat it for several flags or regression targets. Default: label."),
]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="FILE|hf://REPO", help="A tokenizer.json. Default: the one in or beside the model."),
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of text files that are not Unicode. Default: a guess.")
]
Offload = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Keep the optimizer's state in a file there, to save memory.")
]
