"""`benday export`"""

from pathlib import Path
from typing import Annotated

import typer

from benday.base.console import say
from benday.cli import options
from benday.cli.groups import Plugins
from benday.cli.terminal import print_json, print_text
from benday.formats.gguf.tensor_types import FILE_TYPES
from benday.models.exporting import all_formats
from benday.models.loading import load
from benday.tasks.jobs.exporting import convert

FormatOption = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar=f"[{'|'.join(all_formats())}]",
        help="Default: .onnx and .gguf decide, and any other name for a pretrained model is a transformers folder. "
        "peft and gguf-lora hold only adapters.",
    ),
]
DtypeOption = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar=f"[{'|'.join(FILE_TYPES)}]",
        help="The type of the written weights; the last three are for GGUF. Default: float32, or float16 for GGUF.",
    ),
]


def export(
    *,
    model_path: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.", show_default=False)],
    format: FormatOption = None,
    dtype: DtypeOption = None,
    _plugins: Plugins,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Merge a model's adapters and convert it, with no training.

    \b
    benday export adapter -o merged --dtype bfloat16
    benday export adapter -o tuned.gguf --dtype q4_k_m
    benday export tuned -o tuned.onnx
    """
    model = load(model_path, repair=repair)
    for warning in model.inference_warnings:
        say(f"warning: {warning}")
    written = convert(model, model_path, output, format, dtype)
    if as_json:
        print_json({"output": str(output), "format": written.name, "dtype": written.dtype})
    else:
        print_text(" ".join(filter(None, [f"Wrote {output}.", written.advice(output)])))
