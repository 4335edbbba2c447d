"""A trainer's arguments, checked. `Trainer`'s docstring describes each."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

from benday.base.arguments import positive_number, whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.options import option
from benday.distributed.replicas import Replicas
from benday.ir.network import BatchNorm
from benday.ir.types import BFLOAT16, FLOAT16
from benday.runtime.compiling.pattern_set import PatternSet
from benday.runtime.machine import Machine
from benday.training.scaling import INITIAL_SCALE

PRECISIONS = {"float32": None, "float16": FLOAT16, "bfloat16": BFLOAT16}
Precision = Literal["float32", "float16", "bfloat16"]
Names = Iterable[str] | str


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The keyword arguments of `Trainer`."""

    trainable: Names | None = None
    frozen: Names = ()
    outputs: Names = ()
    patterns: PatternSet | None = None
    device: str = "cpu"
    threads: int | None = None
    seed: int = 0
    micro_batches: int = 1
    clip_norm: float | None = None
    batch_norm: BatchNorm = "file"
    memory_limit: int | str | None = None
    precision: Precision = "float32"
    loss_scale: float | Literal["dynamic"] | None = None
    replicas: object = None
    shard_optimizer: bool = False
    shard_weights: bool = False
    offload: PathLike | None = None

    @property
    def machine(self) -> Machine:
        return Machine(self.device, self.threads, self.memory_limit)

    @property
    def offload_folder(self) -> Path | None:
        if self.offload is None:
            return None
        if not isinstance(self.offload, str | os.PathLike) or not os.fspath(self.offload):
            raise InputError(f"offload is {self.offload!r}. Give the path of a folder for the optimizer's state.")
        return Path(self.offload).expanduser().absolute()

    def for_step_spec(self, replicas: Replicas | None) -> dict[str, Any]:
        """Return the settings that shape the graph of a step, checked and as a `StepSpec` holds them."""
        if self.batch_norm not in get_args(BatchNorm):
            raise InputError(f"batch_norm is {self.batch_norm!r}. Choose 'file', 'train' or 'frozen'.")
        if self.precision not in list(PRECISIONS):
            raise InputError(f"precision is {self.precision!r}. {suggest(str(self.precision), PRECISIONS)}")
        if self.shard_optimizer and self.replicas is None:
            raise InputError(
                f"{option('shard_optimizer')} divides the optimizer's state among replicas. Give {option('replicas')} "
                "too."
            )
        if self.shard_weights and self.replicas is None:
            raise InputError(
                f"{option('shard_weights')} divides the weights among replicas. Give {option('replicas')} too."
            )
        return {
            "rank": replicas.rank if replicas else 0,
            "ranks": replicas.size if replicas else 1,
            "shards_optimizer": bool(replicas and (self.shard_optimizer or self.shard_weights)),
            "shards_weights": bool(replicas and self.shard_weights),
            "offloads": self.offload_folder is not None,
            "batch_norm": self.batch_norm,
            "micro_batches": whole_number("micro_batches", self.micro_batches, 1, 2**31),
            "clip_norm": None if self.clip_norm is None else positive_number("clip_norm", self.clip_norm),
            "memory_limit": self.machine.limit_bytes,
            "low_precision": PRECISIONS[self.precision],
            "scaling": self.scaling()[0],
        }

    def scaling(self) -> tuple[Literal["fixed", "dynamic"] | None, float]:
        """Return the kind of loss scaling, and the first scale."""
        scale: object = self.loss_scale
        if scale is None and self.precision != "float16":
            return None, 1
        if scale is None or (isinstance(scale, str) and scale == "dynamic"):
            return "dynamic", INITIAL_SCALE
        if not isinstance(scale, Real) or not 1e-30 < float(scale) < 1e30:
            raise InputError(
                f"{option('loss_scale')} is {scale!r}. Give a positive number that fits float32, or 'dynamic'."
            )
        return "fixed", float(scale)
