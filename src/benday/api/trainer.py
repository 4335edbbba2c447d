"""`Trainer`, the public view of a model in training."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from benday.api.selection import Patterns, checked_patterns
from benday.api.self_check import require_right_results
from benday.base.arguments import whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.options import option
from benday.base.sizes import format_bytes
from benday.distributed.replicas import replicas_of, together
from benday.ir.network import BatchNorm
from benday.ir.types import Array
from benday.models.model import Model, require_model
from benday.report.plan import Plan
from benday.runtime.batches import Batch, stacked
from benday.runtime.training.c_export import export_c
from benday.runtime.training.exporter import ModelExporter
from benday.runtime.training.parameters import AnyLoss, attach_loss, select_parameters
from benday.runtime.training.settings import Names, Precision, TrainerSettings
from benday.runtime.training.state import TrainState
from benday.runtime.training.step import TrainStep
from benday.training.losses.built_in import Loss
from benday.training.optimizers.standard import Optimizer
from benday.training.step_spec import SCALE, SKIPPED, STEPS

#: Constants are worth a warning under `shard_weights` once they take this fraction of the sharded weights' memory.
NOTABLE_SHARE = 0.1


class Parameters(MutableMapping[str, Array]):
    """A trainer's weights, in the file's layout. Reading copies, and assigning sets.

    It lists the parameters, frozen or not. Batch normalization's running statistics can be looked up too.
    """

    def __init__(self, state: TrainState, listed: list[str], lock: AbstractContextManager[object]) -> None:
        self._state, self._listed, self._lock = state, listed, lock

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            return self._state.weight(self._known(name, KeyError)).copy()

    def __setitem__(self, name: str, value: Any) -> None:
        with self._lock:
            self._state.set_weight(self._known(name, InputError), value)

    def __delitem__(self, name: str) -> None:
        raise InputError(f"{name!r} cannot be removed from a trainer. Name it in frozen to keep it from training.")

    def _known(self, name: str, error: type[Exception]) -> str:
        if name not in self:
            raise error(f"There is no parameter {name!r}. {suggest(str(name), self._state.weight_names)}")
        return name

    def __contains__(self, name: object) -> bool:
        return name in self._state.weight_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)


class Trainer:
    """Trains a copy of a model's weights. Each step is one compiled forward pass, backward pass and update.

    Calls from several threads take turns.

    Args:
        model: The model, which training never changes.
        loss: A built-in loss, a function of the model and the batch, or the name of a one-element tensor of the model.
        optimizer: The default is `AdamW()`.
        trainable: The names, globs or modules of the weights that train. The default is all of `model.parameters`.
        frozen: The names, globs or modules of weights that do not train.
        outputs: More tensors for `step` and `evaluate` to return. `"grad:NAME"` is a tensor's gradient.
        patterns: The graph rewrites to use. The default is `Patterns()`.
        device: `"cpu"`, `"cuda"`, or a card such as `"cuda:1"`.
        threads: The default is the cores that the affinity mask and a container's CPU quota leave, and at most
            `OMP_NUM_THREADS`. Results do not depend on it.
        seed: Decides the dropout masks.
        micro_batches: Gradient accumulation. Each batch is split into this many parts, with the same update.
        clip_norm: Gradient clipping. Gradients are scaled down to this global norm.
        batch_norm: `"file"` follows the model, `"train"` uses and tracks each batch's statistics, and `"frozen"` uses
            the stored ones. An ONNX model's running statistics follow ONNX, with its momentum and the biased variance,
            and a pretrained model's follow PyTorch.
        memory_limit: The most memory that the plan may take, in bytes or as text such as `"1.5GiB"`. To fit it, frozen
            weights stream (from disk, or to a GPU from the host) and activations are recomputed.
        precision: Mixed precision. The type of activations and their gradients: `"float32"`, `"bfloat16"` or
            `"float16"`.
        loss_scale: A number, or `"dynamic"`. The default is dynamic for float16, and otherwise no loss scaling.
        replicas: An mpi4py communicator, for data-parallel training.
        shard_optimizer: Divide the optimizer's state among the replicas.
        shard_weights: Divide that state, the weights and the gradients among the replicas.
        offload: A folder in which to keep the optimizer's state, to save memory.
    """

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
        ranks = replicas_of(replicas)  # first, so that from here on a rank that fails takes the others with it
        with_loss, checked_loss = attach_loss(require_model(model), loss)
        names = select_parameters(with_loss, checked_loss, settings)
        step = TrainStep(with_loss, checked_loss, names, optimizer, settings, checked_patterns(patterns), ranks)
        model.check_exportable()
        step.load_weights(with_loss, settings.offload_folder)
        state = TrainState(step.engine, model, with_loss, names.weights)
        if ranks:
            state.start_alike(ranks, with_loss, step.settings())

        self._step, self._state, self._exporter = step, state, ModelExporter(state)
        self._lock, self._is_device_checked = threading.RLock(), False
        self._parameters = Parameters(state, names.parameters, self._lock)
        for warning in (*model.lost_gradients, *_warnings_about(step, state, settings)):
            warnings.warn(warning, stacklevel=2)

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Assign to its hyperparameters to change them between steps."""
        return self._step.optimizer

    @property
    def parameters(self) -> Parameters:
        """The weights by name, frozen or not, in the file's layout. Reading copies a weight, and assigning sets it.

        Batch normalization's running statistics can be looked up too.
        """
        return self._parameters

    @parameters.setter
    def parameters(self, values: Batch) -> None:
        with self._lock:
            self._parameters.update(values)

    @property
    def trainable(self) -> list[str]:
        """The names of the parameters that a step updates."""
        return self._step.engine.step_spec.trainable

    @property
    def step_count(self) -> int:
        """How many updates have been made. The native step counts them, so an interrupt cannot make it wrong."""
        return int(self._step.engine.counter(STEPS))

    @property
    def skipped_steps(self) -> int:
        """How many steps overflowed under loss scaling, and so changed nothing."""
        return int(self._step.engine.counter(SKIPPED))

    @property
    def loss_scale(self) -> float:
        """The current loss scale, or 1 if there is no loss scaling."""
        return float(self._step.engine.counter(SCALE))

    def _check_device(self) -> None:
        """Refuse to train on a GPU that gives wrong results."""
        replicas = self._step.engine.replicas
        try:
            if not self._is_device_checked and (card := self._step.machine.card(replicas)):
                require_right_results(card)
        except Exception as error:  # the other ranks would wait for this one
            if replicas:
                replicas.agree(failure=error)
            raise
        self._is_device_checked = True

    def step(self, batch: Batch) -> dict[str, Array]:
        """Make one update, and return `"loss"`, from before the update, and `outputs`.

        If it raises, nothing has changed.
        """
        with self._lock:
            self._check_device()
            return self._step.run(batch)

    def steps(
        self, batches: Batch | Iterable[Batch], keep: Literal["all", "final", "sum"] | int = "all"
    ) -> dict[str, Array]:
        """Make many updates in one native call. `batches` is a list, or arrays with a leading axis of steps.

        `keep` says what to return of each result: all steps', the final one's, their sum, or every Nth's. An error or
        Ctrl-C keeps the steps completed before it.
        """
        if isinstance(keep, str) and keep not in ("all", "final", "sum"):
            raise InputError(f"keep is {keep!r}. Choose 'all', 'final', 'sum', or a number N to keep every Nth.")
        kept = 1 if keep == "all" else keep if isinstance(keep, str) else whole_number("keep", keep, 1, 2**62)

        with self._lock:
            self._check_device()
            return self._step.run_series(stacked(batches), kept)

    def evaluate(self, batch: Batch, outputs: Names | None = None, *, loss: Loss | None = None) -> dict[str, Array]:
        """Return `outputs`, by default the model's, in inference mode; and `"loss"` if the batch has labels.

        `loss` is a built-in loss to score by, in the place of the one that trains.
        """
        if not isinstance(loss, Loss | None):
            raise InputError(f"loss is {loss!r}. Give a built-in one, such as CrossEntropy('logits').")
        with self._lock:
            if loss is not None:
                self._step.engine.validator.output_names(loss.tensor, "loss")
            return self._step.evaluate(batch, outputs, list(self._state.model.outputs), loss)

    def gradients(self, batch: Batch, wrt: Names | None = None) -> dict[str, Array]:
        """Return the loss's gradients by name, for the trainable parameters or the tensors in `wrt`.

        This changes no state.
        """
        with self._lock:
            self._check_device()
            return self._step.gradients(batch, wrt)

    def plan(self, batch: Batch) -> Plan:
        """Return the plan of a step for this batch's shapes. This builds no kernels and allocates no arena."""
        with self._lock:
            return self._step.plan(batch)

    def check_finite(self) -> None:
        """Raise `NonFiniteError` if `export` would, because training has made a weight NaN or infinite.

        It first frees the memory for activations, so neither it nor an evaluation after it adds to a step's peak.
        """
        with self._lock:
            self._step.engine.release_arena()
            self._exporter.require_finite()

    def fingerprint(self) -> dict[str, str]:
        """Return a string for each setting that decides an update, and a digest of the present `"weights"`.

        `restore` compares no hyperparameters. To notice a change, save the starting fingerprint with the checkpoint.
        It leaves out schedules.
        """
        with self._lock:
            return self._step.settings() | {"weights": self._state.weights_digest()}

    def save(self, path: PathLike, *, metadata: Mapping[str, str] | None = None) -> None:
        """Write all state to one safetensors file, atomically, with your own `metadata` in its header.

        With replicas, every rank must call it.
        """
        with self._lock:
            self._step.follow_optimizer()
            self._state.make_space_for_whole_tensors()
            with together(self._step.engine.replicas):
                self._exporter.require_finite(merged=False)
            self._state.checkpoint(path).write({} if metadata is None else metadata)

    def restore(self, path: PathLike) -> None:
        """Take all state from a file that `save` or an exported step wrote. If it raises, nothing has changed."""
        with self._lock:
            self._step.follow_optimizer()
            self._state.restore(path)

    def export(
        self, path: PathLike, *, format: str | None = None, dtype: str | None = None, parameters: Batch | None = None
    ) -> None:
        """Write an inference model with the present weights, atomically. It may replace the file that was loaded.

        `parameters` are written in place of the weights of those names, and the trainer keeps its own.

        `format` and `dtype` are those of `benday.export`. Under `shard_weights`, call it on all ranks or let the others
        go on to their next call: one that waits in your own barrier cannot help.
        """
        if not isinstance(parameters, Mapping | None):
            raise InputError(f"parameters is a {type(parameters).__name__}. Give a dict from names to arrays.")
        for name in parameters or ():
            self._parameters._known(name, InputError)
        with self._lock:
            self._exporter.write(path, format, dtype, parameters or {})

    def export_c(self, folder: PathLike, batch: Batch, *, name: str = "model", target: str = "host") -> None:
        """Write the step and the evaluation for this batch's shapes, with the present state, as stand-alone C."""
        with self._lock:
            export_c(*parts_of(self), folder, batch, name, target)


class TrainerParts(NamedTuple):
    """The objects behind a `Trainer`: its step, its state and its exporter."""

    step: TrainStep
    state: TrainState
    exporter: ModelExporter


def parts_of(trainer: Trainer) -> TrainerParts:
    """Return the objects behind a trainer, for Benday's own tools. The training loop does not need this."""
    return TrainerParts(trainer._step, trainer._state, trainer._exporter)


def _warnings_about(step: TrainStep, state: TrainState, settings: TrainerSettings) -> Iterator[str]:
    step_spec = step.engine.step_spec
    if step_spec.offloads and not step_spec.state_tensors:
        yield f"{option('offload')} saves nothing, since this optimizer keeps no state."
    if step_spec.shards_weights:
        constants = sum(array.nbytes for array in state.model.arrays.values())
        if constants > NOTABLE_SHARE * sum(bucket.size for bucket in step_spec.sharded_buckets):
            yield (
                f"{option('shard_weights')} does not divide the model's constants, such as the integers that a "
                f"DequantizeLinear reads, so each rank holds all {format_bytes(constants)} of them."
            )
    only_evaluates = isinstance(settings.trainable, tuple) and not settings.trainable
    if not step_spec.trainable and not only_evaluates:
        yield "Nothing will train: the loss depends on no trainable parameter."
