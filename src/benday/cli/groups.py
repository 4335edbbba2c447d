"""Groups of options that several commands share. A command takes a group as one argument."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from functools import wraps
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from benday.api.selection import Patterns, load_plugin
from benday.base.errors import InputError, suggest
from benday.cli import options
from benday.cli.options import repeatable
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


class LevelChoice(StrEnum):
    none = "none"
    minimal = "minimal"
    default = "default"
    all = "all"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of a repeated option, the last counts. For those that choose data, that would drop some in silence."""
        words = [part for each in args for part in (each.split("=", 1) if each.startswith("--") else [each])]
        for option in ("--text", "--label", "--validation"):
            if len(values := {value for flag, value in pairwise(words) if flag == option}) > 1:
                raise InputError(f"{option} takes one value, and is given {sorted(values)}. Join those, or choose one.")
        return super().parse_args(ctx, args)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads options from a signature, so each argument that is a dataclass is spelled out as its fields."""
    parameters = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    @wraps(command, assigned=("__name__", "__doc__"))
    def spelled_out(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members[name]})  # type: ignore[operator]
        command(**given)

    flat = [each for name, own in parameters.items() for each in members.get(name, {name: own}).values()]
    flat = [each.replace(kind=each.KEYWORD_ONLY) for each in flat]
    vars(spelled_out)["__signature__"] = inspect.Signature(flat)
    spelled_out.__annotations__ = {each.name: each.annotation for each in flat}
    return spelled_out


@dataclass
class CompilerOptions:
    """How any graph is compiled and run."""

    outputs: options.Outputs = None
    level: Annotated[LevelChoice, typer.Option("--patterns", help="Which rewrites and planning passes to use.")] = (
        LevelChoice.default
    )
    enable: Annotated[list[str] | None, repeatable("PATTERN", "Use this pattern too.")] = None
    disable: Annotated[list[str] | None, repeatable("PATTERN", "Do not use this pattern, or InPlace, or Fuse.")] = None
    plugin: Annotated[list[Path] | None, repeatable("FILE.py", "Load the patterns that this file defines.")] = None
    threads: options.Threads = None

    def patterns(self) -> Patterns:
        for path in self.plugin or ():
            load_plugin(path)
        return Patterns(self.level.value, enable=self.enable or (), disable=self.disable or ())


@dataclass
class StepOptions(CompilerOptions):
    """What a training step is made of."""

    optimizer_name: Annotated[
        str, typer.Option("--optimizer", metavar="NAME", help=f"One of {', '.join(OPTIMIZERS)}.")
    ] = "adamw"
    momentum: Annotated[float | None, typer.Option(min=0, help="For optimizers that have one.")] = None
    loss: Annotated[
        str | None,
        typer.Option(
            metavar="NAME[:TENSOR]",
            help=f"One of {', '.join(LOSSES)}, on TENSOR or else the model's output; or the name of a loss tensor in "
            "the model. Default: cross-entropy, or mse for float labels.",
        ),
    ] = None
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train only low-rank adapters, such as of rank 8.")
    ] = None
    lora_targets: Annotated[
        list[str] | None, repeatable("GLOB", "The modules to adapt, such as q_proj. Default: all linear layers.")
    ] = None
    trainable: options.Trainable = None
    frozen: options.Frozen = None
    micro_batches: Annotated[
        int, typer.Option(min=1, help="Split each batch into this many parts, to save memory.")
    ] = 1
    clip_norm: Annotated[float | None, typer.Option(help="Scale the gradients down to this global norm.")] = None
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Recompute values until a step fits, as in 1.5GiB.")
    ] = None
    precision: options.Precision = options.PrecisionChoice.float32
    loss_scale: Annotated[
        str | None, typer.Option(metavar="NUMBER|dynamic", help="Default: dynamic for float16, else none.")
    ] = None
    batch_norm: Annotated[
        BatchNormChoice,
        typer.Option(help="Use each batch's statistics (train), the stored ones (frozen), or follow the file."),
    ] = BatchNormChoice.file

    def optimizer(self, **settings: float | None) -> Optimizer:
        if self.optimizer_name.lower() not in OPTIMIZERS:
            raise InputError(
                f"There is no optimizer {self.optimizer_name!r}. {suggest(self.optimizer_name, OPTIMIZERS)}"
            )
        optimizer: Optimizer = OPTIMIZERS[self.optimizer_name.lower()]()
        for name, value in (settings | {"momentum": self.momentum}).items():
            if value is not None:
                setattr(optimizer, name, value)
        return optimizer

    def for_trainer(self) -> dict[str, Any]:
        """Those that are `Trainer`'s arguments, as it takes them."""
        loss_scale: str | float | None = self.loss_scale
        with suppress(ValueError):
            loss_scale = loss_scale and float(loss_scale)
        return {name: getattr(self, name) for name in ("threads", "micro_batches", "clip_norm", "memory_limit")} | {
            "trainable": self.trainable or None,
            "frozen": self.frozen or (),
            "outputs": self.outputs or (),
            "precision": self.precision.value,
            "batch_norm": self.batch_norm.value,
            "loss_scale": loss_scale,
            "patterns": self.patterns(),
        }
