"""Groups of options that several commands share. A command takes a group as one argument."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from benday.api.selection import Patterns
from benday.cli import options
from benday.cli.options import Section, flag, repeatable
from benday.loop.settings import OPTIMIZERS, make_optimizer
from benday.models.adapters import USUAL_BLOCK, lora_settings
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.named_losses import LOSSES
from benday.tasks.plugins import load_plugin
from benday.training.optimizers.standard import Optimizer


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


@dataclass
class Plugins:
    """The --plugin option. Its files are loaded before the command begins, and so before its model."""

    plugin: Annotated[
        list[Path] | None,
        repeatable("FILE.py", "Load this file's ops, patterns, architectures and tasks.", Section.COMPILER),
    ] = None

    def __post_init__(self) -> None:
        for path in self.plugin or ():
            load_plugin(path)


@dataclass
class CompilerOptions(Plugins):
    """How any graph is compiled and run."""

    outputs: options.Outputs = None
    level: Annotated[
        LevelChoice, flag(Section.COMPILER, "--patterns", help="Which rewrites and planning passes to use.")
    ] = LevelChoice.default
    enable: Annotated[list[str] | None, repeatable("PATTERN", "Use this pattern too.", Section.COMPILER)] = None
    disable: Annotated[
        list[str] | None, repeatable("PATTERN", "Do not use this pattern, or InPlace, or Fuse.", Section.COMPILER)
    ] = None
    device: options.Device = "cpu"
    threads: options.Threads = None
    memory_limit: options.MemoryLimit = None

    @property
    def machine(self) -> Machine:
        return Machine(self.device, self.threads, self.memory_limit)

    def patterns(self) -> Patterns:
        return Patterns(self.level.value, enable=self.enable or (), disable=self.disable or ())


@dataclass
class StepOptions(CompilerOptions):
    """What a training step is made of."""

    optimizer_name: Annotated[
        str, flag(Section.OPTIMIZATION, "--optimizer", metavar="NAME", help=f"One of {', '.join(OPTIMIZERS)}.")
    ] = "adamw"
    momentum: Annotated[float | None, flag(Section.OPTIMIZATION, min=0, help="For SGD, RMSprop and Muon.")] = None
    loss: Annotated[
        str | None,
        flag(
            Section.OPTIMIZATION,
            metavar="NAME[:TENSOR]",
            help=f"One of {', '.join(LOSSES)}, on TENSOR or else the model's output; or the name of a loss tensor in "
            "the model. Default: cross-entropy; in train, mse for float labels.",
        ),
    ] = None
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train only LoRA adapters of this rank, such as 8.")
    ] = None
    lora_alpha: Annotated[
        float | None,
        flag(
            Section.PARAMETERS, help="LoRA's alpha. Adapters are scaled by this over the rank. Default: twice the rank."
        ),
    ] = None
    lora_dropout: Annotated[
        float, flag(Section.PARAMETERS, metavar="P", help="The dropout on each adapter's input, such as 0.05.")
    ] = 0
    lora_targets: Annotated[
        list[str] | None,
        repeatable("GLOB", "The modules to adapt, such as q_proj. Default: all linear layers.", Section.PARAMETERS),
    ] = None
    dora: Annotated[
        bool, flag(Section.PARAMETERS, "--dora", help="With --lora, also train the length of each output's weights.")
    ] = False
    base_bits: Annotated[
        int | None,
        flag(
            Section.PARAMETERS, metavar="4|8", help="Freeze and quantize the linear layers. With --lora, that is QLoRA."
        ),
    ] = None
    trainable: options.Trainable = None
    frozen: options.Frozen = None
    micro_batches: Annotated[
        int, flag(Section.RESOURCES, min=1, help="Gradient accumulation: split each batch into this many parts.")
    ] = 1
    clip_norm: Annotated[float | None, flag(Section.OPTIMIZATION, help="Clip the gradients to this global norm.")] = (
        None
    )
    precision: Annotated[
        options.PrecisionChoice,
        flag(
            Section.RESOURCES,
            help="Mixed precision. Default: float32, but train chooses 16 bits where that is faster.",
        ),
    ] = options.PrecisionChoice.float32
    loss_scale: Annotated[
        str | None,
        flag(
            Section.OPTIMIZATION,
            metavar="NUMBER|dynamic",
            help="Loss scaling. Default: dynamic for float16, else none.",
        ),
    ] = None
    batch_norm: Annotated[
        BatchNormChoice,
        flag(
            Section.PARAMETERS,
            help="Use each batch's statistics (train), the stored ones (frozen), or follow the file.",
        ),
    ] = BatchNormChoice.file

    def adapted(self, model: Model, seed: int = 0, is_blank: bool = False) -> Model:
        """Return the model with its adapters and its quantized base.

        A base that `is_blank` has only the right sizes.
        """
        if settings := lora_settings(self.lora, self.lora_alpha, self.lora_targets, self.lora_dropout, self.dora, seed):
            model = model.with_adapters(settings)
        if self.base_bits is not None:
            model = model.quantized(self.base_bits, USUAL_BLOCK, is_blank=is_blank)
        return model

    def optimizer(self, **settings: float | None) -> Optimizer:
        return make_optimizer(self.optimizer_name, momentum=self.momentum, **settings)

    def as_arguments(self) -> dict[str, Any]:
        """Return the options by the names and in the forms that `prepare` and `finetune` take."""
        arguments = vars(self) | {"loss_scale": self._loss_scale()}
        arguments["optimizer"], arguments["patterns"] = arguments.pop("optimizer_name"), arguments.pop("level")
        return arguments

    def _loss_scale(self) -> str | float | None:
        with suppress(ValueError):
            return self.loss_scale and float(self.loss_scale)
        return self.loss_scale

    def for_trainer(self) -> dict[str, Any]:
        """Return the options that are `Trainer`'s arguments, as it takes them."""
        plain = ("device", "threads", "micro_batches", "clip_norm", "memory_limit")
        return {name: getattr(self, name) for name in plain} | {
            "trainable": self.trainable or None,
            "frozen": self.frozen or (),
            "outputs": self.outputs or (),
            "precision": self.precision.value,
            "batch_norm": self.batch_norm.value,
            "loss_scale": self._loss_scale(),
            "patterns": self.patterns(),
        }
