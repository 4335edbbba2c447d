"""The public face of training. Calls from several threads take turns."""

import threading
import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, Literal

from benday.api.c_export import export_c
from benday.api.learner import Learner
from benday.api.outline import AnyLoss
from benday.api.selection import Patterns
from benday.base.arguments import whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.ir.network import BatchNorm
from benday.ir.types import Array
from benday.models.exporting import Format
from benday.models.model import Model
from benday.report.plan import Plan
from benday.runtime.batches import Batch, stacked
from benday.runtime.training.settings import Names, Precision, TrainerSettings
from benday.training.optimizers import Optimizer
from benday.training.recipe import SCALE, SKIPPED, STEPS


class Parameters(MutableMapping[str, Array]):
    """A trainer's weights, in the file's layout. Reading copies, and assigning sets.

    It lists the parameters, frozen or not. Batch normalization's running statistics can be looked up too.
    """

    def __init__(self, learner: Learner, lock: AbstractContextManager[object]) -> None:
        self._learner, self._lock = learner, lock

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            return self._learner.weight(self._known(name, KeyError)).copy()

    def __setitem__(self, name: str, value: Any) -> None:
        with self._lock:
            self._learner.set_weight(self._known(name, InputError), value)

    def __delitem__(self, name: str) -> None:
        raise InputError(f"{name!r} cannot be removed from a trainer. Name it in frozen to keep it from training.")

    def _known(self, name: str, error: type[Exception]) -> str:
        if name not in self:
            raise error(f"There is no parameter {name!r}. {suggest(str(name), self._learner.weight_names)}")
        return name

    def __contains__(self, name: object) -> bool:
        return name in self._learner.weight_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._learner.parameter_names)

    def __len__(self) -> int:
        return len(self._learner.parameter_names)


class Trainer:
    """Trains a copy of a model's weights. docs/api.md describes each argument."""

    def __init__(
        self,
        model: Model,
        loss: AnyLoss,
        optimizer: Optimizer | None = None,
        *,
        trainable: Names | None = None,
        frozen: Names = (),
        outputs: Names = (),
        patterns: Patterns | None = None,
        device: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
        micro_batches: int = 1,
        clip_norm: float | None = None,
        batch_norm: BatchNorm = "file",
        memory_limit: int | str | None = None,
        precision: Precision = "float32",
        loss_scale: float | Literal["dynamic"] | None = None,
        replicas: object = None,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
        offload: PathLike | None = None,
    ) -> None:
        settings = TrainerSettings(
            trainable=trainable,
            frozen=frozen,
            outputs=outputs,
            patterns=patterns,
            device=device,
            threads=threads,
            seed=seed,
            micro_batches=micro_batches,
            clip_norm=clip_norm,
            batch_norm=batch_norm,
            memory_limit=memory_limit,
            precision=precision,
            loss_scale=loss_scale,
            replicas=replicas,
            shard_optimizer=shard_optimizer,
            shard_weights=shard_weights,
            offload=offload,
        )
        self._learner, self._lock = Learner(model, loss, optimizer, settings), threading.RLock()
        self._parameters = Parameters(self._learner, self._lock)
        if not self._learner.recipe.trainable:
            warnings.warn("Nothing will train: the loss depends on no trainable parameter.", stacklevel=2)

    @property
    def optimizer(self) -> Optimizer:
        """Assign to its hyperparameters to change them between steps."""
        return self._learner.optimizer

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @parameters.setter
    def parameters(self, values: Batch) -> None:
        with self._lock:
            self._parameters.update(values)

    @property
    def step_count(self) -> int:
        """How many updates have been made. The native step counts them, so an interrupt cannot make it wrong."""
        return int(self._learner.count(STEPS))

    @property
    def skipped_steps(self) -> int:
        """How many steps overflowed under loss scaling, and so changed nothing."""
        return int(self._learner.count(SKIPPED))

    @property
    def loss_scale(self) -> float:
        """The present scale; 1 if there is no loss scaling."""
        return float(self._learner.count(SCALE))

    def step(self, batch: Batch) -> dict[str, Array]:
        """One update. Returns `"loss"`, from before the update, and `outputs`. If it raises, nothing has changed."""
        with self._lock:
            return self._learner.step(batch)

    def steps(
        self, batches: Batch | Iterable[Batch], keep: Literal["all", "final", "sum"] | int = "all"
    ) -> dict[str, Array]:
        """Many updates in one native call. Each array has a leading axis of steps.

        `keep` says what to return of each result: all steps', the final one's, their sum, or every Nth's. An error or
        Ctrl-C keeps the steps completed before it.
        """
        if isinstance(keep, str) and keep not in ("all", "final", "sum"):
            raise InputError(f"keep is {keep!r}. Choose 'all', 'final', 'sum', or a number N to keep every Nth.")
        kept = 1 if keep == "all" else keep if isinstance(keep, str) else whole_number("keep", keep, 1, 2**62)

        with self._lock:
            return self._learner.steps(stacked(batches), kept)

    def evaluate(self, batch: Batch, outputs: Names | None = None) -> dict[str, Array]:
        """`outputs`, by default the model's, in inference mode; and `"loss"` if the batch has labels."""
        with self._lock:
            return self._learner.evaluate(batch, outputs)

    def gradients(self, batch: Batch, wrt: Names | None = None) -> dict[str, Array]:
        """Name to the loss's gradient, for the trainable parameters or the tensors in `wrt`. It changes no state."""
        with self._lock:
            return self._learner.gradients(batch, wrt)

    def plan(self, batch: Batch) -> Plan:
        """The plan of a step for this batch's shapes. It builds no kernels and allocates no arena."""
        with self._lock:
            return self._learner.plan(batch)

    def save(self, path: PathLike) -> None:
        """Write all state to one safetensors file, atomically. With replicas, every rank must call it."""
        with self._lock:
            self._learner.save(path, {})

    def restore(self, path: PathLike) -> None:
        """Take all state from a file that `save` or an exported step wrote. If it raises, nothing has changed."""
        with self._lock:
            self._learner.restore(path)

    def export(self, path: PathLike, *, format: Format = "onnx") -> None:
        """Write an inference model with the present weights, atomically. It may replace the file that was loaded.

        For a model from a checkpoint, the formats "transformers" and "peft" write a folder. Under `shard_weights`, call
        it on all ranks or let the others go on to their next call: one that waits in your own barrier cannot help.
        """
        with self._lock:
            self._learner.export(path, format)

    def export_c(self, folder: PathLike, batch: Batch, *, name: str = "model", target: str = "host") -> None:
        """Write the step and the evaluation for this batch's shapes, with the present state, as stand-alone C."""
        with self._lock:
            export_c(self._learner, folder, batch, name, target)
