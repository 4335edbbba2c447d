"""A model in training. `Trainer` is its public face, and the tasks use it directly. Its callers take turns."""

import hashlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np

from benday.api.outline import AnyLoss, Outline
from benday.backends.store import StoreLayout
from benday.base.arguments import whole_number
from benday.base.errors import Error, InputError
from benday.base.files import PathLike
from benday.base.mapped import copied_out, require_unchanged
from benday.base.sizes import format_bytes
from benday.data.texts import CAPACITY
from benday.distributed.replicas import Replicas, replicas_of, together
from benday.formats.onnx.document import Document
from benday.formats.onnx.own_functions import uses_own_ops, with_functions
from benday.ir.arrays import as_numbers, converted, digest_of_arrays, is_finite
from benday.ir.types import Array, Type, widened
from benday.models.exporting import Export, Format
from benday.models.lora import adapted_names
from benday.models.model import Model, document_of
from benday.models.pretrained.packing import Packer
from benday.report.plan import Plan
from benday.runtime.batches import Batch, require_mapping
from benday.runtime.checkpoints.checkpoint import Checkpoint, write_file
from benday.runtime.checkpoints.identity import Identity, identity_of
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.engine import Engine
from benday.runtime.migrations import PresentModel
from benday.runtime.training.finite import FiniteGuard, require_finite_merge
from benday.runtime.training.settings import Names, TrainerSettings
from benday.runtime.training.whole_state import WholeState
from benday.training.losses import Loss
from benday.training.optimizers import Optimizer
from benday.training.recipe import (
    COUNTERS,
    GRADIENT,
    IS_CORRECT,
    LABEL_LOSSES,
    SCALE,
    SEED,
    SKIPPED,
    STEPS,
    Recipe,
    Request,
    SlotKey,
)
from benday.training.scaling import SMALLEST_SCALE

SCALE_STRIDE = 16
NOTABLE_SHARE = 0.1


class Learner:
    def __init__(
        self,
        model: Model,
        loss: AnyLoss,
        optimizer: Optimizer | None,
        settings: TrainerSettings,
        packer: Packer | None = None,
    ) -> None:
        """With a `packer`, that model's packed form is what runs."""
        #: First, so that from here on a rank that fails takes the others with it.
        self.replicas = replicas = replicas_of(settings.replicas)
        outline = Outline(Model(packer.document) if packer else model, loss, optimizer, settings, replicas)
        if uses_own_ops(document_of(model)):  # one that cannot be written must say so before it trains
            with_functions(document_of(model))
        for caution in outline.document.lost_gradients:
            warnings.warn(caution, stacklevel=3)
        self.optimizer, self.loss, self.grouping = outline.optimizer, outline.loss, outline.grouping
        self.machine, self._packer = settings.machine, packer and packer.without_weights()
        self._trainable, self.parameter_names = outline.trainable, outline.parameter_names
        #: Those that can be read and set, and that a checkpoint holds. A LoRA base is not among them.
        self.weight_names = outline.weight_names
        has_loss_function = not isinstance(loss, Loss | str)
        self._with_loss = outline.document.without_arrays(outline.document.arrays) if has_loss_function else None
        self._seeks_scale = outline.seeks_scale
        self.step_request, folder = outline.step.request, settings.offload_folder
        if folder and not outline.grouping.slots:
            warnings.warn("offload saves nothing, since this optimizer keeps no state.", stacklevel=3)
        engine = outline.step.engine(outline.document, replicas, folder)
        engine.store.write(SCALE, outline.first_scale)
        engine.store.write(SEED, whole_number("seed", settings.seed, 0, 2**64 - 1))
        self._original = document_of(model).without_arrays(engine.compiler.recipe.weights)
        recipe = engine.compiler.recipe
        if recipe.shards_weights:
            _warn_of_whole_constants(self._original, recipe)
        if replicas:
            shared = list(recipe.state), recipe.weights, recipe.is_sharded, recipe.shards_weights, recipe.offloads
            replicas.require_same(shared, "the model or its settings")
        self.state = WholeState(engine, replicas)
        if replicas:
            self._start_alike(replicas, outline.document)
        self._guard = FiniteGuard(self.weight_names, self._exported)

    def _start_alike(self, replicas: Replicas, document: Document) -> None:
        """No rank's store may have a whole weight, so they come from the documents."""
        recipe, store = self.recipe, self.engine.store

        def given(name: str) -> Array:
            return copied_out(document.arrays[name], recipe.whole_type(name).dtype)

        self.frozen_digest = self._digest_of_fixed(given)
        for name, value in (self.settings() | {"nodes": self.identity, "constant weights": self.frozen_digest}).items():
            replicas.require_same(value, f"their {name}")
        for key in (*COUNTERS, *(("weight", name) for name in self.weight_names)):
            replicas.broadcast(array := store.read(key).copy() if key in COUNTERS else given(key[1]))
            store.write(key, recipe.own_part(key, array))

    @property
    def engine(self) -> Engine:
        return self.state.engine

    @property
    def recipe(self) -> Recipe:
        return self.engine.compiler.recipe

    def count(self, counter: SlotKey) -> Any:
        return self.engine.store.read(counter).item()

    def together(self) -> AbstractContextManager[None]:
        """If the block raises on any rank, it raises on all."""
        return together(self.replicas)

    def settings(self) -> dict[str, str]:
        """What decides an update, by a name that users know. A schedule cannot be compared."""
        recipe, optimizer = self.recipe, self.optimizer
        groups = {"": optimizer.settings()} | {each: optimizer.settings((each,)) for each in optimizer.groups}
        loss = self.loss
        found: dict[str, object] = {
            "optimizer": type(optimizer).__name__,
            "loss": loss if isinstance(loss, str) else (type(loss).__name__, _plain(vars(loss))),
            "trainable set": _digest_of(sorted(recipe.trainable)),
            "precision": recipe.narrow and recipe.narrow.name,
            "loss scaling": self.count(SCALE) if recipe.scaling == "fixed" else recipe.scaling,
            "clip norm": recipe.clip_norm,
            "batch norm setting": recipe.batch_norm,
        }
        for name in groups[""]:
            values = {pattern: group[name] for pattern, group in groups.items()}
            found["learning rate" if name == "lr" else f"setting of {name}"] = _digest_of(_plain(values))
        return {name: str(value) for name, value in found.items()}

    def digest(self) -> str:
        """Of the weights that a checkpoint holds, as they are now."""
        return digest_of_arrays(map(self.weight, sorted(self.weight_names)))

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self._original)

    @property
    def present_model(self) -> PresentModel:
        return PresentModel(self._original, self._with_loss or self._original, self.identity, self.frozen_digest)

    def _digest_of_fixed(self, weight_of: Callable[[str], Array]) -> str:
        """Of the arrays that a checkpoint does not hold: a LoRA base, quantized weights and constants."""
        names = {*self.recipe.weights, *self._original.arrays} - set(self.weight_names)
        arrays = self._original.arrays
        return digest_of_arrays(arrays[name] if name in arrays else weight_of(name) for name in sorted(names))

    @cached_property
    def frozen_digest(self) -> str:
        return self._digest_of_fixed(self.weight)

    def weight(self, name: str) -> Array:
        """Read-only, and good until the next step."""
        return self.state.read(("weight", name))

    def set_weight(self, name: str, value: Any, alone: bool = False) -> None:
        """`alone` is for a rank that sets a sharded weight while the others wait."""
        (shape, dtype), array = self.recipe.whole_type(name), as_numbers(name, value)
        if array.shape != shape:
            raise InputError(f"{name!r} has shape {list(shape)}, so it cannot be set to {list(array.shape)}.")
        key, array = ("weight", name), converted(name, array, dtype)
        self.state.write(key, array if key in self.recipe.state else array.copy(), alone)

    def _follow_optimizer(self) -> None:
        """A change to the graph of an update needs new images, and perhaps a larger state."""
        self.grouping.refresh()
        if self.grouping.groups == self.recipe.groups:
            return
        validator, compiler, store = self.engine.validator, self.engine.compiler, self.engine.store
        recipe = replace(self.recipe, groups=self.grouping.groups, slots=self.grouping.slots)
        if recipe.slots != self.recipe.slots:
            store = store.with_new_state(StoreLayout.of(recipe, compiler.backend.target.alignment))
            for key in self.recipe.state:
                store.write(key, self.engine.store.read(key))
        self.state.engine = Engine(
            validator, Compiler(recipe, compiler.patterns, compiler.backend), store, self.replicas
        )

    def coefficients(self, steps_ahead: int = 0) -> list[tuple[float, ...]]:
        return self.grouping.coefficients(self.count(STEPS) + steps_ahead)

    def _fed(self, batch: Batch) -> Batch:
        return self._packer.pack(batch, int(batch.get(CAPACITY, 0))) if self._packer else batch

    def step(self, batch: Batch) -> dict[str, Array]:
        """Whoever has not asked for scaling expects a first step to count, so it is tried until the scale fits."""
        self._follow_optimizer()
        batch = self._fed(batch)
        while True:
            may_retry = self._seeks_scale and not self.count(STEPS) and self.count(SCALE) > SMALLEST_SCALE
            results = self.engine.run(self.step_request, batch, self.coefficients())
            if not may_retry or self.count(STEPS):
                return results
            self.engine.store.write(SKIPPED, self.count(SKIPPED) - 1)

    def _run_at_a_fitting_scale(self, request: Request, batch: Batch) -> dict[str, Array]:
        """Only a step can skip an overflow. Any other call lowers a dynamic scale for itself."""
        if self.recipe.scaling != "dynamic" or not any(name.startswith(GRADIENT) for name in request.outputs):
            return self.engine.run(request, batch)
        given = self.count(SCALE)
        try:
            while True:
                results = self.engine.run(request, batch)
                fits = all(is_finite(array) for name, array in results.items() if name.startswith(GRADIENT))
                if all(self.replicas.agree(fits) if self.replicas else [fits]) or self.count(SCALE) <= SMALLEST_SCALE:
                    return results
                self.engine.store.write(SCALE, max(self.count(SCALE) / SCALE_STRIDE, SMALLEST_SCALE))
        finally:
            self.engine.store.write(SCALE, given)

    def steps(self, batches: Batch, keep: Literal["final", "sum"] | int) -> dict[str, Array]:
        self._follow_optimizer()
        return self.engine.run_series(
            self.step_request, batches, lambda count: np.array(list(map(self.coefficients, range(count)))), keep
        )

    def plan(self, batch: Batch) -> Plan:
        self._follow_optimizer()
        return self.engine.plan(self.step_request, self._fed(batch))

    def bytes_needed(self, request: Request, batch: Batch) -> int:
        """Return the memory that a call takes, with the weights and the optimizer's state. It compiles the call."""
        self._follow_optimizer()
        arrays = self.engine.validator.arrays(request, self._fed(batch))
        return self.engine.load(request, arrays).image.total_bytes

    def validate(self, request: Request, batch: Batch) -> dict[str, Array]:
        """Run an evaluation that yields the loss and what `request` names, and nothing else."""
        batch = self._fed(batch)
        results = self.engine.run(request, batch)
        return self._packer.unpack(results, batch, LABEL_LOSSES, IS_CORRECT) if self._packer else results

    def evaluate(self, batch: Batch, outputs: Names | None = None) -> dict[str, Array]:
        require_mapping(batch)
        validator, batch = self.engine.validator, self._fed(batch)

        def is_fed(request: Request) -> bool:
            return all(name in batch for name in validator.required_inputs(request))

        with_loss = is_fed(Request("evaluate", (), with_loss=True))
        if outputs is None:
            names = tuple(name for name in self._original.outputs if with_loss or name != self.loss)
        else:
            names = validator.output_names(outputs, "outputs", gradients=True)
        with_loss = with_loss or not names or any(name.startswith(GRADIENT) for name in names)
        plain = [name for name in self.step_request.outputs if with_loss or not name.startswith(GRADIENT)]
        extra = [name for name in plain if is_fed(Request("evaluate", (name,)))]
        request = Request("evaluate", tuple(dict.fromkeys((*names, *extra))), with_loss)
        results = self._run_at_a_fitting_scale(request, batch)
        return self._packer.unpack(results, batch) if self._packer else results

    def gradients(self, batch: Batch, wrt: Names | None) -> dict[str, Array]:
        names = self._trainable if wrt is None else self.engine.validator.output_names(wrt, "wrt")
        results = self._run_at_a_fitting_scale(
            Request("gradients", tuple(GRADIENT + name for name in names), True), self._fed(batch)
        )
        return {name: results[GRADIENT + name] for name in names}

    def checkpoint(self, path: PathLike) -> Checkpoint:
        self._follow_optimizer()
        return Checkpoint(path, self.recipe, self.weight_names, self.present_model, self.state, self.replicas)

    def _make_room_for_whole_tensors(self) -> None:
        if self.recipe.offloads or self.recipe.shards_weights:
            self.engine.release_arena()

    def save(self, path: PathLike, notes: Mapping[str, str]) -> None:
        self._make_room_for_whole_tensors()
        with self.together():
            self.require_finite(merged=False)
        self.checkpoint(path).write(notes)

    def restore(self, path: PathLike) -> None:
        checkpoint = self.checkpoint(path)
        self.engine.release_arena()  # the state is held twice for a moment
        self.engine.store = checkpoint.read()

    @property
    def output_names(self) -> list[str]:
        """The model's own."""
        return list(self._original.outputs)

    def _exported(self, name: str) -> Array:
        if name not in self.recipe.weights:
            return self._original.arrays[name]
        with np.errstate(over="ignore"):  # the guard reports it
            return self.weight(name).astype(self.recipe.weights[name].dtype, copy=False)

    @property
    def can_export(self) -> bool:
        try:
            self.require_finite()
        except (Error, MemoryError):
            return False
        return True

    def require_finite(self, merged: bool = True) -> None:
        require_unchanged(self.engine.store.files)  # or what another file holds could pass for divergence
        self.engine.store.flush()
        self._guard.require(self.weight_names, self._exported)
        if merged and adapted_names(self._original):
            require_finite_merge(self._original, self._exported)

    @property
    def exporter(self) -> Export:
        return Export(self._original, self._exported, self.weight_names, self.engine.store.files)

    def export(self, path: PathLike, format: Format = "onnx") -> None:
        self._make_room_for_whole_tensors()
        self.require_finite()
        self.exporter.write(path, format)

    def export_trained(self, path: PathLike) -> None:
        """Only what steps change, as safetensors. It is small under LoRA, and reads nothing of the model's file."""
        self._guard.require(names := (*self.recipe.trainable, *self.recipe.statistics), self._exported)
        types = {name: self.recipe.whole_type(name) for name in names}
        write_file(path, {name: Type(shape, widened(dtype)) for name, (shape, dtype) in types.items()}, self.weight, {})


def _warn_of_whole_constants(document: Document, recipe: Recipe) -> None:
    whole = sum(each.nbytes for each in document.arrays.values())
    if whole > NOTABLE_SHARE * sum(each.size for each in recipe.divided_buckets):
        warnings.warn(
            f"shard_weights does not divide quantized weights and other constants, so each rank holds all "
            f"{format_bytes(whole)} of them.",
            stacklevel=4,
        )


def _plain(settings: Mapping[str, Any]) -> list[tuple[str, object]]:
    """As far as they can be compared between processes, which functions and other objects cannot."""
    comparable = ((name, each) for name, each in settings.items() if isinstance(each, str | Real | tuple | np.ndarray))
    return sorted((name, each.tolist() if isinstance(each, np.ndarray) else each) for name, each in comparable)


def _digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
