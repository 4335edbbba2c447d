"""Groups of options that several commands share. A command takes a group as one argument."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from benday.api.selection import Patterns
from benday.base.errors import InputError, suggest
from benday.base.options import naming_flags
from benday.base.progress import showing
from benday.cli import options
from benday.cli.options import repeatable
from benday.models.adapters import ALPHA_PER_RANK, USUAL_BLOCK, require_rank
from benday.models.model import Model
from benday.models.model import lora as with_lora
from benday.runtime.machine import Machine
from benday.tasks.named_losses import LOSSES
from benday.tasks.plugins import load_plugin
from benday.training.optimizers.adaptive import Adadelta, Adagrad, Adamax, Lamb, RMSprop
from benday.training.optimizers.standard import SGD, Adam, AdamW, Optimizer

OPTIMIZERS: dict[str, Any] = {
    optimizer.__name__.lower(): optimizer for optimizer in (SGD, Adam, AdamW, Adamax, Adagrad, RMSprop, Adadelta, Lamb)
}


class BatchNormChoice(StrEnum):
    """The values of --batch-norm."""

    file = "file"
    train = "train"
    frozen = "frozen"


class LevelChoice(StrEnum):
    """The values of --patterns."""

    none = "none"
    minimal = "minimal"
    default = "default"
    all = "all"


class Command(TyperCommand):
    """A command that refuses a single-valued option which is given twice with different values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments.

        The parser keeps the last value of a repeated option, so a twin in which all may repeat looks first.
        """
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


@dataclass
class Plugins:
    """The --plugin option. Its files are loaded before the command begins, and so before its model."""

    plugin: Annotated[
        list[Path] | None, repeatable("FILE.py", "Load this file's ops, patterns, architectures and tasks.")
    ] = None

    def __post_init__(self) -> None:
        for path in self.plugin or ():
            load_plugin(path)


@dataclass
class CompilerOptions(Plugins):
    """How any graph is compiled and run."""

    outputs: options.Outputs = None
    level: Annotated[LevelChoice, typer.Option("--patterns", help="Which rewrites and planning passes to use.")] = (
        LevelChoice.default
    )
    enable: Annotated[list[str] | None, repeatable("PATTERN", "Use this pattern too.")] = None
    disable: Annotated[list[str] | None, repeatable("PATTERN", "Do not use this pattern, or InPlace, or Fuse.")] = None
    device: options.Device = "cpu"
    threads: options.Threads = None

    @property
    def machine(self) -> Machine:
        return Machine(self.device, self.threads)

    def patterns(self) -> Patterns:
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
            "the model. Default: cross-entropy; in train, mse for float labels.",
        ),
    ] = None
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train only low-rank adapters, such as of rank 8.")
    ] = None
    lora_targets: Annotated[
        list[str] | None, repeatable("GLOB", "The modules to adapt, such as q_proj. Default: all linear layers.")
    ] = None
    base_bits: Annotated[
        int | None, typer.Option(metavar="4|8", help="Freeze the linear layers, in so many bits. Use it with --lora.")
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
    precision: Annotated[
        options.PrecisionChoice,
        typer.Option(help="The type of activations. Left out, a task of train takes bfloat16 where that is faster."),
    ] = options.PrecisionChoice.float32
    loss_scale: Annotated[
        str | None, typer.Option(metavar="NUMBER|dynamic", help="Default: dynamic for float16, else none.")
    ] = None
    batch_norm: Annotated[
        BatchNormChoice,
        typer.Option(help="Use each batch's statistics (train), the stored ones (frozen), or follow the file."),
    ] = BatchNormChoice.file

    def adapted(self, model: Model, seed: int = 0, is_blank: bool = False) -> Model:
        """Return the model with its adapters and its quantized base.

        A base that `is_blank` has only the right sizes.
        """
        require_rank(self.lora, self.lora_targets)
        if self.lora:
            model = with_lora(
                model, rank=self.lora, alpha=ALPHA_PER_RANK * self.lora, targets=self.lora_targets or None, seed=seed
            )
        if self.base_bits is not None:
            model = model.quantized(self.base_bits, USUAL_BLOCK, is_blank=is_blank)
        return model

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
        """Return the options that are `Trainer`'s arguments, as it takes them."""
        loss_scale: str | float | None = self.loss_scale
        with suppress(ValueError):
            loss_scale = loss_scale and float(loss_scale)
        plain = ("device", "threads", "micro_batches", "clip_norm", "memory_limit")
        return {name: getattr(self, name) for name in plain} | {
            "trainable": self.trainable or None,
            "frozen": self.frozen or (),
            "outputs": self.outputs or (),
            "precision": self.precision.value,
            "batch_norm": self.batch_norm.value,
            "loss_scale": loss_scale,
            "patterns": self.patterns(),
        }
