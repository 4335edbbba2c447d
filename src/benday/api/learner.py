"""A model in training. `Trainer` is its public face, and the tasks use it directly. Its callers take turns."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from benday.api.batches import Batch, require_mapping
from benday.api.checkpoints import Checkpoint
from benday.api.compiler import Compiler
from benday.api.engine import Engine
from benday.api.finite import FiniteGuard
from benday.api.intake import Intake
from benday.api.recipes import backend_for, recipe_for, store_for
from benday.api.selection import checked_patterns
from benday.api.settings import Names, TrainerSettings
from benday.backends.store import StoreLayout
from benday.base.arguments import whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.system import default_threads
from benday.distributed.replicas import Replicas, replicas_of
from benday.formats.onnx.document import Document
from benday.ir.arrays import as_numbers, converted, digest_of_arrays, is_finite
from benday.ir.types import FLOAT16, Array
from benday.models.builder import Builder, Symbol
from benday.models.lora import base_names
from benday.models.model import Model, document_of, write_for_inference
from benday.models.roles import select, selector
from benday.report.plan import Plan
from benday.training.groups import Grouping
from benday.training.losses import Loss, scored_tensor
from benday.training.optimizers import AdamW, Optimizer
from benday.training.recipe import COUNTERS, GRADIENT, SCALE, SEED, SKIPPED, STEPS, Recipe, Request, SlotKey
from benday.training.scaling import SMALLEST_SCALE

SCALE_STRIDE = 16

AnyLoss = Loss | str | Callable[[Builder], Symbol]


class Learner:
    def __init__(self, model: Model, loss: AnyLoss, optimizer: Optimizer | None, settings: TrainerSettings) -> None:
        #: First, so that from here on a rank that fails takes the others with it.
        self.replicas = replicas = replicas_of(settings.replicas)
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"optimizer is {optimizer!r}. Give an instance, such as benday.AdamW(lr=1e-3).")
        self.optimizer = optimizer or AdamW()
        document, self.loss = _with_loss(model, loss)
        chosen = (
            document.parameter_names
            if settings.trainable is None
            else select(document, settings.trainable, "trainable")
        )
        excluded = set(select(document, settings.frozen, "frozen"))
        self._trainable = [name for name in chosen if name not in excluded]
        self.parameter_names = list(dict.fromkeys((*document.parameter_names, *self._trainable)))
        #: Those that can be read and set, and that a checkpoint holds. A LoRA base is not among them.
        self.weight_names = dict.fromkeys((*self.parameter_names, *document.statistics_names))
        self._formerly = {name: role.formerly for name, role in document.roles.items() if role.formerly}
        if not base_names(document):
            self.weight_names |= dict.fromkeys(name for name, was in self._formerly.items() if was == "parameter")
        self._wiring = document.wiring_digest

        behind_loss = document.sources_of([scored_tensor(self.loss)])
        self._seeks_scale = settings.loss_scale is None and _computes_in_float16(document, behind_loss)
        if self._seeks_scale:
            settings = replace(settings, loss_scale="dynamic")  # its small gradients would vanish
        trained = tuple(name for name in self._trainable if name in behind_loss)
        self._grouping = Grouping(self.optimizer, trained, selector(document, "groups", self.weight_names))
        recipe = recipe_for(
            document,
            self.weight_names,
            trained=trained,
            statistics=tuple(document.statistics_names),
            loss=self.loss,
            optimizer=type(self.optimizer),
            groups=self._grouping.groups,
            slots=self._grouping.slots,
            **settings.for_recipe(),
            **(
                {"rank": replicas.rank, "ranks": replicas.size, "is_sharded": bool(settings.shard_optimizer)}
                if replicas
                else {}
            ),
        )
        backend = backend_for(settings.threads, replicas.threads if replicas else default_threads())
        store, intake = store_for(recipe, document, backend), Intake(document, self.loss)
        store.write(SCALE, settings.scaling()[1])
        store.write(SEED, whole_number("seed", settings.seed, 0, 2**64 - 1))
        self.engine = Engine(intake, Compiler(recipe, checked_patterns(settings.patterns), backend), store, replicas)
        self._original = document_of(model).without_arrays(recipe.weights)
        self.step_request = Request("step", intake.output_names(settings.outputs, "outputs", gradients=True), True)
        intake.required_inputs(self.step_request)  # lists unsupported ops now
        if replicas:
            self._start_alike(replicas)
        self._guard = FiniteGuard(self.weight_names, self._exported)

    def _start_alike(self, replicas: Replicas) -> None:
        recipe, store = self.recipe, self.engine.store
        replicas.require_same((list(recipe.state), recipe.weights, recipe.is_sharded), "the model or its settings")
        for name, value in (self.settings() | {"constant weights": self._fixed_digest}).items():
            replicas.require_same(value, f"their {name}")

        for key in (*COUNTERS, *(("weight", name) for name in self.weight_names)):
            replicas.broadcast(array := store.read(key).copy())
            store.write(key, array)

    @property
    def recipe(self) -> Recipe:
        return self.engine.compiler.recipe

    def count(self, counter: SlotKey) -> Any:
        return self.engine.store.read(counter).item()

    def together(self) -> AbstractContextManager[None]:
        """If the block raises on any rank, it raises on all."""
        return self.replicas.together() if self.replicas else nullcontext()

    def settings(self) -> dict[str, str]:
        """What decides an update, by a name that users know. A schedule cannot be compared."""
        recipe, optimizer = self.recipe, self.optimizer
        groups = [optimizer.settings(patterns) for patterns in ((), *((each,) for each in optimizer.groups))]
        found: dict[str, object] = {
            "optimizer": type(optimizer).__name__,
            "loss": self.loss if isinstance(self.loss, str) else (type(self.loss).__name__, self.loss.tensor),
            "precision": recipe.narrow and recipe.narrow.name,
            "loss scaling": self.count(SCALE) if recipe.scaling == "fixed" else recipe.scaling,
            "clip norm": recipe.clip_norm,
            "batch norm setting": recipe.batch_norm,
        }
        for name in groups[0]:
            values = {repr(None if callable(group[name]) else group[name]) for group in groups}
            found["learning rate" if name == "lr" else f"setting of {name}"] = sorted(values)
        return {name: str(value) for name, value in found.items()}

    def digest(self) -> str:
        """Of the weights that a checkpoint holds, as they are now."""
        return digest_of_arrays(map(self.weight, sorted(self.weight_names)))

    @cached_property
    def _fixed_digest(self) -> str:
        """Of the arrays that a checkpoint does not hold: a LoRA base, quantized weights and constants."""
        names = {*self.recipe.weights, *self._original.arrays} - set(self.weight_names)
        return digest_of_arrays(map(self._exported, sorted(names)))

    def weight(self, name: str) -> Array:
        """Read-only, and good until the next step."""
        return self.engine.store.read(("weight", name))

    def set_weight(self, name: str, value: Any) -> None:
        present, array = self.weight(name), as_numbers(name, value)
        if array.shape != present.shape:
            raise InputError(f"{name!r} has shape {list(present.shape)}, so it cannot be set to {list(array.shape)}.")
        array = converted(name, array, present.dtype)
        self.engine.store.write(("weight", name), array if ("weight", name) in self.recipe.state else array.copy())

    def _follow_optimizer(self) -> None:
        """A change to the graph of an update needs new images, and perhaps a larger state."""
        if not self._grouping.refresh():
            return
        intake, compiler, store = self.engine.intake, self.engine.compiler, self.engine.store
        recipe = replace(self.recipe, groups=self._grouping.groups, slots=self._grouping.slots)
        if recipe.slots != self.recipe.slots:
            store = store.with_new_state(StoreLayout.of(recipe, compiler.backend.target.alignment))
            for key in self.recipe.state:
                store.write(key, self.engine.store.read(key))
        self.engine = Engine(intake, Compiler(recipe, compiler.patterns, compiler.backend), store, self.replicas)

    def coefficients(self, steps_ahead: int = 0) -> list[tuple[float, ...]]:
        return self._grouping.coefficients(self.count(STEPS) + steps_ahead)

    def step(self, batch: Batch) -> dict[str, Array]:
        """Whoever has not asked for scaling expects a first step to count, so it is tried until the scale fits."""
        self._follow_optimizer()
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
        return self.engine.plan(self.step_request, batch)

    def bytes_needed(self, batch: Batch) -> int:
        """As in its plan. This takes the image that the step will run, which a warm cache has without planning."""
        self._follow_optimizer()
        arrays = self.engine.intake.arrays(self.step_request, batch)
        return self.engine.load(self.step_request, arrays).image.total_bytes

    def evaluate(self, batch: Batch, outputs: Names | None = None) -> dict[str, Array]:
        require_mapping(batch)
        intake = self.engine.intake

        def is_fed(request: Request) -> bool:
            return all(name in batch for name in intake.required_inputs(request))

        with_loss = is_fed(Request("evaluate", (), with_loss=True))
        if outputs is None:
            names = tuple(name for name in self._original.outputs if with_loss or name != self.loss)
        else:
            names = intake.output_names(outputs, "outputs", gradients=True)
        with_loss = with_loss or not names or any(name.startswith(GRADIENT) for name in names)
        plain = [name for name in self.step_request.outputs if with_loss or not name.startswith(GRADIENT)]
        extra = [name for name in plain if is_fed(Request("evaluate", (name,)))]
        return self._run_at_a_fitting_scale(
            Request("evaluate", tuple(dict.fromkeys((*names, *extra))), with_loss), batch
        )

    def gradients(self, batch: Batch, wrt: Names | None) -> dict[str, Array]:
        names = self._trainable if wrt is None else self.engine.intake.output_names(wrt, "wrt")
        results = self._run_at_a_fitting_scale(
            Request("gradients", tuple(GRADIENT + name for name in names), True), batch
        )
        return {name: results[GRADIENT + name] for name in names}

    def _checkpoint(self, path: PathLike) -> Checkpoint:
        self._follow_optimizer()
        return Checkpoint(
            path, self.recipe, self.weight_names, self._wiring, self._fixed_digest, self._formerly, self.replicas
        )

    def save(self, path: PathLike, notes: Mapping[str, str]) -> None:
        self.require_finite()
        self._checkpoint(path).write(self.engine.store, notes)

    def restore(self, path: PathLike) -> dict[str, str]:
        """Returns the file's metadata, with the notes that it was saved with."""
        checkpoint = self._checkpoint(path)
        self.engine.store, metadata = checkpoint.read(self.engine.store)
        return metadata

    def _exported(self, name: str) -> Array:
        if name not in self.recipe.weights:
            return self._original.arrays[name]
        with np.errstate(over="ignore"):  # the guard reports it
            return self.weight(name).astype(self.recipe.weights[name].dtype, copy=False)

    @property
    def is_finite(self) -> bool:
        return self._guard.spoiled(self._exported) is None

    def require_finite(self) -> None:
        self._guard.require(self._exported)

    def export(self, path: PathLike) -> None:
        self.require_finite()
        write_for_inference(self._original, path, self._exported, self.engine.store.files)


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
    name, names = scored_tensor(loss), document.tensor_names
    if name not in names:
        raise InputError(
            f"The loss reads {name!r}, which the model lacks. {suggest(name, [*document.outputs, *names])}"
        )
    return document, loss


def _computes_in_float16(document: Document, tensors: set[str]) -> bool:
    casts = (node for node in document.nodes if node.op_type == "Cast" and node.outputs[0] in tensors)
    arrays = (array for name, array in document.arrays.items() if name in tensors)
    return any(array.dtype == FLOAT16 for array in arrays) or any(
        node.type_attribute("to") == FLOAT16 for node in casts
    )
