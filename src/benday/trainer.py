"""Training."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any, Literal

import numpy as np

from benday.arguments import positive_number, whole_number
from benday.batches import Batch, as_numbers, converted, require_mapping, stacked
from benday.engine import Engine
from benday.errors import InputError, suggest
from benday.files import PathLike
from benday.ir.types import BFLOAT16, FLOAT16, Array, Type, widened
from benday.onnx_io.builder import Builder, Symbol
from benday.onnx_io.document import Document
from benday.onnx_io.importer import BatchNorm
from benday.onnx_io.lora import merge_adapters
from benday.onnx_io.model import Model, document_of
from benday.onnx_io.protos import needed_nodes, tensor_names
from benday.onnx_io.roles import select
from benday.onnx_io.writing import switch_to_inference, write_document
from benday.patterns.selection import Patterns
from benday.report.plan import Plan
from benday.report.sizes import parse_bytes
from benday.runtime.checkpoint import read_state, save_state
from benday.runtime.replicas import Replicas, replicas_of
from benday.training.groups import Grouping
from benday.training.losses import Loss
from benday.training.optimizers import AdamW, Optimizer
from benday.training.recipe import GRADIENT, SCALE, SEED, SKIPPED, STEPS, Recipe, Request, recipe_for
from benday.training.scaling import INITIAL_SCALE

PRECISIONS = {"float32": None, "float16": FLOAT16, "bfloat16": BFLOAT16}

Names = Iterable[str] | str


class Parameters(MutableMapping[str, Array]):
    """A trainer's weights, in the file's layout. Reading copies, and assigning sets.

    It lists the parameters, frozen or not. Batch normalization's running statistics can be looked up too.
    """

    def __init__(self, engine: Engine, listed: list[str]) -> None:
        self._engine, self._listed = engine, listed

    def __getitem__(self, name: str) -> Array:
        with self._engine.lock:
            return self._engine.state["weight", name].copy() if name in self else self._missing(name, KeyError)

    def __setitem__(self, name: str, value: Any) -> None:
        with self._engine.lock:
            target = self._engine.state["weight", name] if name in self else self._missing(name, InputError)
            array = as_numbers(name, value)
            if array.shape != target.shape:
                raise InputError(
                    f"{name!r} has shape {list(target.shape)}, so it cannot be set to {list(array.shape)}."
                )
            target[...] = converted(name, array, target.dtype)

    def __delitem__(self, name: str) -> None:
        raise InputError(f"{name!r} cannot be removed from a trainer. Name it in frozen to keep it from training.")

    def _missing(self, name: str, error: type[Exception]) -> Array:
        raise error(f"There is no parameter {name!r}. {suggest(str(name), self._engine.recipe.weights)}")

    def __contains__(self, name: object) -> bool:
        return name in self._engine.recipe.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)


class Trainer:
    """Trains a copy of a model's weights. docs/api.md describes each argument."""

    def __init__(
        self,
        model: Model,
        loss: Loss | str | Callable[[Builder], Symbol],
        optimizer: Optimizer | None = None,
        *,
        trainable: Names | None = None,
        frozen: Names = (),
        outputs: Names = (),
        patterns: Patterns | None = None,
        threads: int | None = None,
        seed: int = 0,
        micro_batches: int = 1,
        clip_norm: float | None = None,
        batch_norm: BatchNorm = "file",
        memory_limit: int | str | None = None,
        precision: Literal["float32", "float16", "bfloat16"] = "float32",
        loss_scale: float | Literal["dynamic"] | None = None,
        replicas: object = None,
        shard_optimizer: bool = False,
    ) -> None:
        ranks = replicas_of(replicas)  # first, so that from here on a rank that fails takes the others with it
        if batch_norm not in ("file", "train", "frozen"):
            raise InputError(f"batch_norm is {batch_norm!r}. Choose 'file', 'train' or 'frozen'.")
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"optimizer is {optimizer!r}. Give an instance, such as benday.AdamW(lr=1e-3).")
        document, resolved_loss = _with_loss(model, loss)
        chosen = document.parameter_names if trainable is None else select(document, trainable, "trainable")
        excluded = set(select(document, frozen, "frozen"))
        self._trainable = [name for name in chosen if name not in excluded]
        listed = list(dict.fromkeys((*document.parameter_names, *self._trainable)))

        recipe = recipe_for(document, dict.fromkeys((*listed, *document.statistics_names)))
        recipe.loss, recipe.optimizer, recipe.batch_norm = resolved_loss, optimizer or AdamW(), batch_norm
        recipe.micro_batches = whole_number("micro_batches", micro_batches, 1, 2**31)
        recipe.clip_norm = None if clip_norm is None else positive_number("clip_norm", clip_norm)
        recipe.memory_limit = None if memory_limit is None else parse_bytes("memory_limit", memory_limit)
        behind_loss = needed_nodes(document.graph.node, [str(recipe.loss_tensor)])[1]
        updated = [name for name in self._trainable if name in behind_loss]
        for name in updated:
            recipe.state["weight", name] = Type(recipe.weights[name].shape, widened(recipe.weights[name].dtype))
        scale = _set_precision(recipe, precision, loss_scale)
        if shard_optimizer and replicas is None:
            raise InputError("shard_optimizer divides the optimizer's state among replicas. Give replicas too.")
        if ranks:
            recipe.rank, recipe.ranks = ranks.rank, ranks.size
            recipe.shard(updated if shard_optimizer else [])
        self._grouping = Grouping(recipe, updated)
        self._engine = Engine(recipe, document, patterns, threads, ranks)
        self._engine.state[SCALE][...] = scale
        self._engine.state[SEED][...] = whole_number("seed", seed, 0, 2**64 - 1)
        self._parameters = Parameters(self._engine, listed)
        self._original = document_of(model).copy()
        self._original.arrays = recipe.document.arrays
        self._outputs = self._engine.output_names(outputs, "outputs", gradients=True)
        self._step = Request("step", self._outputs, with_loss=True)
        self._engine.required_inputs(self._step)  # lists unsupported ops now
        if ranks:
            ranks.require_same((list(recipe.state), recipe.weights, bool(shard_optimizer)), "the model or its settings")
            state = self._engine.state
            for slot in (slot for key, slot in state.slots.items() if key[0] in ("weight", "counter")):
                ranks.broadcast(state.block[slot.address : slot.address + slot.size])
        if not updated:
            warnings.warn("Nothing will train: the loss depends on no trainable parameter.", stacklevel=2)

    @property
    def optimizer(self) -> Optimizer:
        """Assign to its hyperparameters to change them between steps."""
        return self._grouping.optimizer

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @parameters.setter
    def parameters(self, values: Batch) -> None:
        with self._engine.lock:
            self._parameters.update(values)

    @property
    def step_count(self) -> int:
        """How many updates have been made. The native step counts them, so an interrupt cannot make it wrong."""
        return int(self._engine.state[STEPS])

    @property
    def skipped_steps(self) -> int:
        """How many steps overflowed under loss scaling, and so changed nothing."""
        return int(self._engine.state[SKIPPED])

    @property
    def loss_scale(self) -> float:
        """The present scale; 1 if there is no loss scaling."""
        return float(self._engine.state[SCALE])

    def step(self, batch: Batch) -> dict[str, Array]:
        """One update. Returns `"loss"`, from before the update, and `outputs`. If it raises, nothing has changed."""
        with self._engine.lock:
            self._follow_optimizer()
            return self._engine.run(self._step, batch, np.array(self._grouping.coefficients(self.step_count)))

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

        def numbers(count: int) -> Array:
            return np.array([self._grouping.coefficients(self.step_count + each) for each in range(count)])

        with self._engine.lock:
            self._follow_optimizer()
            return self._engine.run_series(self._step, stacked(batches), numbers, kept)

    def _follow_optimizer(self) -> None:
        if self._grouping.refresh():
            self._engine.recipe_changed()

    def evaluate(self, batch: Batch, outputs: Names | None = None) -> dict[str, Array]:
        """`outputs`, by default the model's, in inference mode; and `"loss"` if the batch has labels."""
        require_mapping(batch)
        engine = self._engine

        def is_fed(request: Request) -> bool:
            return all(name in batch for name in engine.required_inputs(request))

        with_loss = is_fed(Request("evaluate", (), with_loss=True))
        if outputs is None:
            names = tuple(name for name in self._original.outputs if with_loss or name != engine.recipe.loss)
        else:
            names = engine.output_names(outputs, "outputs", gradients=True)
        with_loss = with_loss or not names or any(name.startswith(GRADIENT) for name in names)
        plain = [name for name in self._outputs if with_loss or not name.startswith(GRADIENT)]
        extra = [name for name in plain if is_fed(Request("evaluate", (name,)))]
        return engine.run(Request("evaluate", tuple(dict.fromkeys((*names, *extra))), with_loss), batch)

    def gradients(self, batch: Batch, wrt: Names | None = None) -> dict[str, Array]:
        """Name to the loss's gradient, for the trainable parameters or the tensors in `wrt`. It changes no state."""
        names = self._trainable if wrt is None else self._engine.output_names(wrt, "wrt")
        results = self._engine.run(Request("gradients", tuple(GRADIENT + name for name in names), True), batch)
        return {name: results[GRADIENT + name] for name in names}

    def plan(self, batch: Batch) -> Plan:
        """The plan of a step for this batch's shapes. It builds no kernels and allocates no arena."""
        with self._engine.lock:
            self._follow_optimizer()
            return self._engine.plan(self._step, batch)

    def _profile(self, batch: Batch) -> Array:
        return self._engine.profile(self._step, batch, np.array(self._grouping.coefficients(0)))

    def save(self, path: PathLike) -> None:
        """Write all state to one safetensors file, atomically. With replicas, every rank must call it."""
        self._save(path, {})

    def restore(self, path: PathLike) -> None:
        """Take all state from a file that `save` wrote, on any number of ranks. If it raises, nothing has changed."""
        self._restore(path)

    def _save(self, path: PathLike, notes: Mapping[str, str]) -> None:
        with self._engine.lock:
            self._follow_optimizer()
            save_state(path, self._engine.recipe, self._engine.state, self._engine.replicas, notes)

    def _restore(self, path: PathLike) -> dict[str, str]:
        with (engine := self._engine).lock:
            self._follow_optimizer()
            restored = engine.new_state()
            metadata = read_state(path, engine.recipe, engine.state, restored, engine.replicas)
            engine.state = restored
        return metadata

    def export(self, path: PathLike) -> None:
        """Write an inference model with the present weights, atomically. It may replace the file that was loaded."""
        document, weights = self._original.copy(), self._engine.recipe.weights
        switch_to_inference(document.graph)

        def array_of(name: str) -> Array:
            if name not in weights:
                return self._original.arrays[name]
            return self._engine.state["weight", name].astype(weights[name].dtype, copy=False)

        with self._engine.lock:
            write_document(document, path, merge_adapters(document, array_of))


def recipe_of(trainer: Trainer) -> Recipe:
    return trainer._engine.recipe


def replicas_behind(trainer: Trainer) -> Replicas | None:
    return trainer._engine.replicas


def release_arena(trainer: Trainer) -> None:
    """Give its pages back until the next call needs them."""
    with trainer._engine.lock:
        trainer._engine.arena.resize(0)


def _set_precision(recipe: Recipe, precision: str, loss_scale: object) -> float:
    """Returns the first loss scale."""
    if precision not in list(PRECISIONS):
        raise InputError(f"precision is {precision!r}. {suggest(str(precision), PRECISIONS)}")
    recipe.narrow = PRECISIONS[precision]
    if loss_scale is None and precision != "float16":
        return 1
    if loss_scale is None or (isinstance(loss_scale, str) and loss_scale == "dynamic"):
        recipe.scaling = "dynamic"
        return INITIAL_SCALE
    if not isinstance(loss_scale, Real) or not 1e-30 < float(loss_scale) < 1e30:
        raise InputError(f"loss_scale is {loss_scale!r}. Give a positive number that fits float32, or 'dynamic'.")
    recipe.scaling = "fixed"
    return float(loss_scale)


def _with_loss(model: Model, loss: object) -> tuple[Document, Loss | str]:
    """A loss function extends a copy of the model, and becomes the name of a tensor in that."""
    document = document_of(model)
    if callable(loss) and not isinstance(loss, type):
        builder = Builder(model)
        loss = loss(builder)
        if not isinstance(loss, Symbol | str):
            raise InputError(f"The loss function returned {loss!r}. It must return a tensor of its builder.")
        document = document_of(builder.build(loss))
    loss = loss.name if isinstance(loss, Symbol) else loss
    if not isinstance(loss, Loss | str):
        raise InputError(
            f"loss is {loss!r}. Give a loss such as CrossEntropy('logits'), a tensor's name or a function."
        )
    name, names = loss if isinstance(loss, str) else loss.tensor, tensor_names(document.graph)
    if name not in names:
        raise InputError(
            f"The loss reads {name!r}, which the model lacks. {suggest(name, [*document.outputs, *names])}"
        )
    return document, loss
