"""The options of a run that are no arguments of `Trainer`, as `finetune` and `benday train` both take them."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from benday.api.selection import Patterns
from benday.base.arguments import whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.options import TRANSFORMERS_NAMES, option
from benday.distributed.launchers import require_joined
from benday.distributed.replicas import import_mpi
from benday.loop.schedules import Schedule
from benday.models.exporting import OutputFormat, format_for, format_named
from benday.models.model import Model
from benday.runtime.training.settings import TrainerSettings
from benday.tasks.validation.own_metrics import MetricFunction
from benday.training.optimizers.adaptive import Adadelta, Adagrad, Adamax, Lamb, RMSprop
from benday.training.optimizers.muon import Muon
from benday.training.optimizers.standard import SGD, Adam, AdamW, Optimizer

OPTIMIZERS: dict[str, Any] = {
    optimizer.__name__.lower(): optimizer for optimizer in (SGD, Adam, AdamW, Adamax, Adagrad, RMSprop, Adadelta, Lamb)
}
#: A job's default learning rates are AdamW's.
OPTIMIZERS["muon"] = partial(Muon, adjust_lr_fn="match_rms_adamw")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How long a run is, how its learning rate moves, and what it writes. docs/guides/runs.md describes them."""

    format: str | None = None
    dtype: str | None = None
    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    schedule: str | None = None
    warmup: float | None = None
    optimizer: Optimizer | str = "adamw"
    weight_decay: float | None = None
    momentum: float | None = None
    patience: int | None = None
    metrics: Mapping[str, MetricFunction] | None = None
    maximize: str | None = None
    minimize: str | None = None
    checkpoint: PathLike | bool | None = None
    log_dir: PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "batch_size", "patience"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1, 2**62)
        Schedule(self.schedule, self.warmup)  # making these checks their options, before any data is read
        self.new_optimizer()
        if not isinstance(self.checkpoint, str | os.PathLike | bool | None):
            raise InputError(f"checkpoint is {self.checkpoint!r}. Give a path, or False for no training checkpoint.")
        if not isinstance(self.log_dir, str | os.PathLike | None):
            raise InputError(f"log_dir is {self.log_dir!r}. Give the path of a folder.")
        if self.maximize and self.minimize:
            raise InputError(f"One metric chooses the best step. Give {option('maximize')} or {option('minimize')}.")

    def new_optimizer(self) -> Optimizer:
        return make_optimizer(self.optimizer, weight_decay=self.weight_decay, momentum=self.momentum)

    def output_format(self, output: PathLike, model: Model) -> OutputFormat:
        """Return the format in which the model is written: the one that is given, or the one that its name implies."""
        return format_named(format_for(output, self.format, is_pretrained=bool(model.pretrained)), self.dtype)

    @property
    def named_checkpoint(self) -> Path | None:
        """The file of the training checkpoint, if the user has named one."""
        return Path(self.checkpoint) if isinstance(self.checkpoint, str | os.PathLike) else None

    @property
    def autosaves(self) -> bool:
        """Whether the run keeps a training checkpoint beside its output, as it does by default."""
        return self.named_checkpoint is None and self.checkpoint is not False


RUN_OPTIONS = [field.name for field in fields(RunSettings)]
TRAINER_OPTIONS = [*(field.name for field in fields(TrainerSettings)), "enable", "disable"]


def run_settings(options: Mapping[str, Any]) -> RunSettings:
    """Return the run's own settings among all its options. An option that is None gets its default."""
    for name in options:
        if name in TRANSFORMERS_NAMES:
            raise InputError(f"There is no option {name!r}. Benday's nearest is {option(TRANSFORMERS_NAMES[name])}.")
        if name not in (*RUN_OPTIONS, *TRAINER_OPTIONS):
            raise InputError(f"There is no option {name!r}. {suggest(name, [*RUN_OPTIONS, *TRAINER_OPTIONS])}")
    return RunSettings(**{name: options[name] for name in RUN_OPTIONS if options.get(name) is not None})


def trainer_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments for `Trainer` among a run's options, with objects in the place of their names."""
    arguments = {name: options[name] for name in TRAINER_OPTIONS if options.get(name) is not None}
    enable, disable = arguments.pop("enable", ()), arguments.pop("disable", ())
    arguments["patterns"] = _patterns(arguments.get("patterns", "default"), enable, disable)
    arguments["replicas"] = communicator_of(arguments.get("replicas"))
    return arguments


def make_optimizer(optimizer: Optimizer | str, **hyperparameters: float | None) -> Optimizer:
    """Return a new optimizer from its name, or a copy of one, with those hyperparameters that are not None."""
    made: Optimizer
    if isinstance(optimizer, Optimizer):
        made = copy.deepcopy(optimizer)
    elif not isinstance(optimizer, str):
        raise InputError(f"optimizer is {optimizer!r}. Give a name, or an instance such as benday.AdamW(lr=1e-4).")
    elif optimizer.lower() in OPTIMIZERS:
        made = OPTIMIZERS[optimizer.lower()]()
    else:
        raise InputError(f"There is no optimizer {optimizer!r}. {suggest(optimizer, OPTIMIZERS)}")
    for name, value in hyperparameters.items():
        if value is not None:
            setattr(made, name, value)
    return made


def communicator_of(replicas: object) -> object:
    """Return MPI's world for the name "mpi", and any other value of `replicas` as it is."""
    if not isinstance(replicas, str) or replicas != "mpi":
        return replicas
    world = import_mpi().COMM_WORLD
    require_joined(world.size)
    return world


def _patterns(patterns: Any, enable: Iterable[str], disable: Iterable[str]) -> object:
    """Return the `Patterns` for the name of a level. An instance is returned as it is."""
    if isinstance(patterns, str):
        level: Any = patterns
        return Patterns(level, enable=enable, disable=disable)
    if enable or disable:
        raise InputError("enable and disable change a level of patterns, such as 'default'. Give them to Patterns.")
    return patterns
