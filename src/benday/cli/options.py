"""The options that the commands share, and the loss, optimizer and patterns that they describe."""

from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from benday.api.selection import Patterns, load_plugin
from benday.base.errors import InputError, suggest
from benday.tasks.named_losses import LOSSES
from benday.training.adaptive import Adadelta, Adagrad, Adamax, Lamb, RMSprop
from benday.training.optimizers import SGD, Adam, AdamW, Optimizer

OPTIMIZERS: dict[str, Any] = {
    each.__name__.lower(): each for each in (SGD, Adam, AdamW, Adamax, Adagrad, RMSprop, Adadelta, Lamb)
}


class BatchNormChoice(StrEnum):
    file = "file"
    train = "train"
    frozen = "frozen"


class PrecisionChoice(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


class TaskChoice(StrEnum):
    classify = "classify"
    regress = "regress"
    lm = "lm"
    masked_lm = "masked-lm"


class LevelChoice(StrEnum):
    none = "none"
    minimal = "minimal"
    default = "default"
    all = "all"


def _repeatable(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} May be repeated.")


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/REPO[/FILE].", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Repair = Annotated[bool, typer.Option(help="Undo what exporters do to tied and equal weights.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Default: the cores that this process may use.")]
Seed = Annotated[int, typer.Option(min=0, help="Decides the shuffling and the dropout masks.")]
BatchSize = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Rows per batch. Default: what the model fixes, or 32; 16 for text or images; 4 for language models.",
    ),
]
Trainable = Annotated[list[str] | None, _repeatable("GLOB", "Train only these, such as 'head.*'.")]
Frozen = Annotated[list[str] | None, _repeatable("GLOB", "Do not train these.")]
Outputs = Annotated[list[str] | None, _repeatable("TENSOR", "A tensor to return.")]
BatchNorm = Annotated[
    BatchNormChoice,
    typer.Option(help="Use each batch's statistics (train), the stored ones (frozen), or follow the file."),
]
MicroBatches = Annotated[int, typer.Option(min=1, help="Split each batch into this many parts, to save memory.")]
ClipNorm = Annotated[float | None, typer.Option(help="Scale the gradients down to this global norm.")]
Precision = Annotated[PrecisionChoice, typer.Option(help="The type in which activations and their gradients are kept.")]
LossScale = Annotated[
    str | None, typer.Option(metavar="NUMBER|dynamic", help="Default: dynamic under float16, else none.")
]
MemoryLimit = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Recompute values until a step fits, as in 1.5GiB.")
]
Level = Annotated[LevelChoice, typer.Option("--patterns", help="Which rewrites and planning passes to use.")]
Enable = Annotated[list[str] | None, _repeatable("PATTERN", "Use this pattern too.")]
Disable = Annotated[list[str] | None, _repeatable("PATTERN", "Do not use this pattern, or InPlace, or Fuse.")]
Plugin = Annotated[list[Path] | None, _repeatable("FILE.py", "Load the patterns that this file defines.")]
OptimizerName = Annotated[str, typer.Option("--optimizer", metavar="NAME", help=f"One of {', '.join(OPTIMIZERS)}.")]
Momentum = Annotated[float | None, typer.Option(min=0, help="For optimizers that have one.")]
Text = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of text. Default: the one called text.")]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="FILE|hf://REPO", help="A tokenizer.json. Default: the one in or beside the model."),
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of text files that are neither Unicode nor Windows-1252.")
]
Lora = Annotated[
    int | None, typer.Option(min=1, metavar="RANK", help="Train only low-rank adapters, such as of rank 8.")
]
LoraTargets = Annotated[
    list[str] | None, _repeatable("GLOB", "The modules to adapt, such as q_proj. Default: all linear layers.")
]
LossName = Annotated[
    str | None,
    typer.Option(
        "--loss",
        metavar="NAME[:TENSOR]",
        help=f"One of {', '.join(LOSSES)}, on TENSOR or else the model's output; or the name of a loss tensor in the "
        "model. Default: cross-entropy, or mse for float labels.",
    ),
]


def choose_patterns(given: Mapping[str, Any]) -> Patterns:
    """From a command's arguments."""
    for path in given["plugin"] or ():
        load_plugin(Path(path))
    return Patterns(given["level"], enable=given["enable"] or (), disable=given["disable"] or ())


def trainer_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that are `Trainer`'s, as it takes them."""
    plain = ("threads", "micro_batches", "clip_norm", "memory_limit", "precision", "batch_norm", "loss_scale")
    arguments = {name: given[name] for name in plain} | {name: given[name] or () for name in ("frozen", "outputs")}
    with suppress(ValueError, TypeError):
        arguments["loss_scale"] = float(given["loss_scale"])
    return arguments | {"trainable": given["trainable"] or None, "patterns": choose_patterns(given)}


def choose_optimizer(name: str, **given: float | None) -> Optimizer:
    if name.lower() not in OPTIMIZERS:
        raise InputError(f"There is no optimizer {name!r}. {suggest(name, OPTIMIZERS)}")
    optimizer: Optimizer = OPTIMIZERS[name.lower()]()
    for setting, value in given.items():
        if value is not None:
            setattr(optimizer, setting, value)
    return optimizer
