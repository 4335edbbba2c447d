"""The entry points of a model in training: the step, evaluation and gradients."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benday.base.arguments import whole_number
from benday.base.errors import InputError
from benday.base.options import option
from benday.distributed.replicas import Replicas
from benday.ir.arrays import is_finite
from benday.ir.types import Array
from benday.models.model import Model
from benday.models.selection import selector
from benday.report.plan import Plan
from benday.runtime.batches import Batch, require_mapping
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.pattern_set import PatternSet
from benday.runtime.compiling.step_specs import step_spec_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.runtime.training.gradient_caching import GradientCaching
from benday.runtime.training.packing import Packing
from benday.runtime.training.parameters import ParameterNames, behind_loss, hidden_matrices
from benday.runtime.training.settings import Names, TrainerSettings
from benday.training.losses.forward_passes import MissingArrayError
from benday.training.losses.gradient_cache import can_be_split
from benday.training.losses.objectives import FunctionObjective, Objective
from benday.training.optimizers.groups import Grouping
from benday.training.optimizers.standard import AdamW, Optimizer
from benday.training.scaling import SMALLEST_SCALE
from benday.training.step_spec import GRADIENT, IS_CORRECT, LABEL_LOSSES, SCALE, SEED, SKIPPED, STEPS, EntryPoint

#: A call that cannot skip an overflow divides the loss scale by this, and tries again.
SCALE_STRIDE = 16
#: As the `outputs` of an evaluation, these ask a cross-entropy for its results by label, in place of the logits.
RESULTS_BY_LABEL = (LABEL_LOSSES, IS_CORRECT)


class TrainStep:
    """Compiles and runs a model's training step, and the evaluation and gradients that share its weights.

    It can plan at once, and run after `load_weights`. Not thread-safe: the caller holds the lock.
    """

    def __init__(
        self,
        model: Model,
        loss: Objective | str,
        names: ParameterNames,
        optimizer: Optimizer | None,
        settings: TrainerSettings,
        patterns: PatternSet,
        replicas: Replicas | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"optimizer is {optimizer!r}. Give an instance, such as benday.AdamW(lr=1e-3).")
        if not can_be_split(loss) and settings.micro_batches != 1:
            raise InputError(
                f"The loss compares the rows of a batch with each other, so {option('micro_batches')} would change "
                f"it. To save memory, give {option('memory_limit')} instead."
            )
        self.optimizer = optimizer or AdamW()
        self.loss = loss
        self.names = names
        self.machine = settings.machine
        self._seed = whole_number("seed", settings.seed, 0, 2**64 - 1)

        # A float16 model's small gradients would vanish without loss scaling.
        self._seeks_scale = settings.loss_scale is None and model.computes_in_float16(behind_loss(model, loss))
        if self._seeks_scale:
            settings = replace(settings, loss_scale="dynamic")
        self._first_scale = settings.scaling()[1]

        matrices = hidden_matrices(model, settings) if self.optimizer.NEEDS_WHOLE_MATRICES else {}
        self.grouping = Grouping(self.optimizer, names.trained, selector(model, "groups", names.weights), matrices)
        step_spec = step_spec_for(
            model,
            names.weights,
            trained=names.trained,
            statistics=tuple(model.statistics_names),
            loss=loss,
            optimizer=type(self.optimizer),
            groups=self.grouping.groups,
            state_tensors=self.grouping.state_tensors,
            **settings.for_step_spec(replicas),
        )
        compiler = Compiler(step_spec, patterns, self.machine.backend(replicas, step_spec.low_precision))
        validator = InputValidator(model, loss)
        self.entry_point = EntryPoint("step", validator.output_names(settings.outputs, "outputs", gradients=True), True)
        validator.required_inputs(self.entry_point)  # this lists unsupported ops now
        self._without_labels: set[tuple[object, ...]] = set()  # the keys of batches that an objective could not score
        self._packing = Packing(model, step_spec)
        self.engine = Engine(validator, compiler, replicas=replicas)
        self._gradient_caching = GradientCaching(self.engine)

    def _call(self, entry_point: EntryPoint, batch: Batch, runs: bool = True) -> tuple[EntryPoint, Batch]:
        """Return the entry point and the batch as the engine gets them. `runs` is false for a plan."""
        return self._gradient_caching.applied(self._packing.applied(entry_point, batch), batch, runs)

    def load_weights(self, model: Model, offload: Path | None) -> None:
        """Fill the weight store from the model, and start the counters."""
        self.engine.load_weights(model, offload)
        self.engine.store.write(SCALE, self._first_scale)
        self.engine.store.write(SEED, self._seed)

    def follow_optimizer(self) -> None:
        """Take up changes to the optimizer's hyperparameters. Some change the update's graph, or add to its state."""
        self.grouping.refresh()
        if self.grouping.groups != self.engine.step_spec.groups:
            self.engine.set_step_spec(
                replace(self.engine.step_spec, groups=self.grouping.groups, state_tensors=self.grouping.state_tensors)
            )

    def coefficients(self, steps_ahead: int = 0) -> list[tuple[float, ...]]:
        """Return the optimizer's numbers for the next update, or for a later one, with a row for each group."""
        return self.grouping.coefficients(self.engine.counter(STEPS) + steps_ahead)

    def run(self, batch: Batch) -> dict[str, Array]:
        """Make one update.

        A user who has not asked for loss scaling expects the first step to count, so it is tried until the scale fits.
        """
        self.follow_optimizer()
        engine, (entry_point, batch) = self.engine, self._call(self.entry_point, batch)
        while True:
            may_retry = self._seeks_scale and not engine.counter(STEPS) and engine.counter(SCALE) > SMALLEST_SCALE
            results = engine.run(entry_point, batch, self.coefficients())
            if not may_retry or engine.counter(STEPS):
                return results
            engine.store.write(SKIPPED, engine.counter(SKIPPED) - 1)

    def run_series(self, batches: Batch, keep: Literal["final", "sum"] | int) -> dict[str, Array]:
        """Make an update for each entry of the batches' leading axis, in one native call."""

        def coefficients(steps: int) -> Array:
            return np.array([self.coefficients(step) for step in range(steps)])

        self.follow_optimizer()
        self.require_one_pass("Several steps in one call")
        entry_point = self._packing.applied(self.entry_point, batches)
        return self.engine.run_series(entry_point, batches, coefficients, keep)

    def require_one_pass(self, subject: str) -> None:
        if self._gradient_caching.is_needed(self.entry_point):
            raise InputError(
                f"{subject} cannot have a loss that compares rows together with {option('micro_batches')} or "
                "replicas, since that takes two calls. Leave those out, or call `step`."
            )

    def plan(self, batch: Batch) -> Plan:
        self.follow_optimizer()
        return self.engine.plan(*self._call(self.entry_point, batch, runs=False))

    def bytes_needed(self, batch: Batch, evaluated: Names | None = None, loss: Objective | None = None) -> int:
        """Compile a step, or the evaluation of those outputs, and return its memory with weights and state."""
        self.follow_optimizer()
        entry_point = (
            self.entry_point if evaluated is None else self._evaluation_entry_point(batch, evaluated, [], loss)
        )
        entry_point, batch = self._call(entry_point, batch, runs=False)
        return self.engine.load(entry_point, self.engine.validator.arrays(entry_point, batch)).executable.total_bytes

    def _evaluation_entry_point(
        self, batch: Batch, outputs: Names | None, model_outputs: list[str], loss: Objective | None
    ) -> EntryPoint:
        """Return the entry point that yields `outputs`, and the loss and the step's outputs if the batch allows."""
        validator = self.engine.validator

        def can_compute(entry_point: EntryPoint) -> bool:
            return all(name in batch for name in validator.required_inputs(entry_point))

        with_loss = (
            can_compute(EntryPoint("evaluate", (), True, loss=loss)) and tuple(batch) not in self._without_labels
        )
        by_label = outputs is RESULTS_BY_LABEL
        if outputs is None:
            names = tuple(name for name in model_outputs if with_loss or name != self.loss)
            may_make_inputs = with_loss and isinstance(loss or self.loss, FunctionObjective)
            names = () if may_make_inputs and not can_compute(EntryPoint("evaluate", names)) else names
        else:
            names = () if by_label else validator.output_names(outputs, "outputs", gradients=True)
        with_loss = with_loss or bool(loss) or not names or any(name.startswith(GRADIENT) for name in names)
        of_step = [name for name in self.entry_point.outputs if with_loss or not name.startswith(GRADIENT)]
        extra = [name for name in of_step if not by_label and can_compute(EntryPoint("evaluate", (name,)))]
        return EntryPoint("evaluate", tuple(dict.fromkeys((*names, *extra))), with_loss, by_label, loss=loss)

    def evaluate(
        self, batch: Batch, outputs: Names | None, model_outputs: list[str], loss: Objective | None = None
    ) -> dict[str, Array]:
        """Run the model in inference mode. Without `outputs`, return `model_outputs`."""
        require_mapping(batch)
        entry_point = self._evaluation_entry_point(batch, outputs, model_outputs, loss)
        try:
            return self._run_at_a_fitting_scale(entry_point, batch)
        except MissingArrayError:
            if loss or tuple(batch) in self._without_labels:
                raise
        self._without_labels.add(tuple(batch))
        return self.evaluate(batch, outputs, model_outputs)

    def gradients(self, batch: Batch, wrt: Names | None) -> dict[str, Array]:
        names = self.names.chosen if wrt is None else self.engine.validator.output_names(wrt, "wrt")
        entry_point = EntryPoint("gradients", tuple(GRADIENT + name for name in names), with_loss=True)
        results = self._run_at_a_fitting_scale(entry_point, batch)
        return {name: results[GRADIENT + name] for name in names}

    def _run_at_a_fitting_scale(self, entry_point: EntryPoint, batch: Batch) -> dict[str, Array]:
        """Run a call that is no step. Only a step can skip an overflow, so this lowers a dynamic scale for itself."""
        engine, (entry_point, batch) = self.engine, self._call(entry_point, batch)
        if engine.step_spec.scaling != "dynamic" or not any(name.startswith(GRADIENT) for name in entry_point.outputs):
            return engine.run(entry_point, batch)
        original_scale = engine.counter(SCALE)
        try:
            while True:
                results = engine.run(entry_point, batch)
                fits = all(is_finite(array) for name, array in results.items() if name.startswith(GRADIENT))
                fits = all(engine.replicas.agree(fits)) if engine.replicas else fits
                if fits or engine.counter(SCALE) <= SMALLEST_SCALE:
                    return results
                engine.store.write(SCALE, max(engine.counter(SCALE) / SCALE_STRIDE, SMALLEST_SCALE))
        finally:
            engine.store.write(SCALE, original_scale)

    def settings(self) -> dict[str, str]:
        """Return what decides an update, by names that users know. A schedule is a function, and is left out.

        Training checkpoints store these strings.
        """
        step_spec, optimizer, loss = self.engine.step_spec, self.optimizer, self.loss
        groups = {"": optimizer.settings()} | {pattern: optimizer.settings((pattern,)) for pattern in optimizer.groups}
        settings: dict[str, object] = {
            "optimizer": type(optimizer).__name__,
            "loss": loss if isinstance(loss, str) else (type(loss).__name__, _comparable(vars(loss))),
            "trainable set": _digest_of(sorted(step_spec.trainable)),
            "precision": step_spec.low_precision and step_spec.low_precision.name,
            "loss scaling": self.engine.counter(SCALE) if step_spec.scaling == "fixed" else step_spec.scaling,
            "clip norm": step_spec.clip_norm,
            "batch norm setting": step_spec.batch_norm,
        }
        for name in groups[""]:
            values = {pattern: group[name] for pattern, group in groups.items()}
            settings["learning rate" if name == "lr" else f"setting of {name}"] = _digest_of(_comparable(values))
        return {name: str(value) for name, value in settings.items()}


def _comparable(settings: Mapping[str, Any]) -> list[tuple[str, object]]:
    """Return the settings that can be compared between processes, which functions and other objects cannot."""
    return sorted(
        (name, value.tolist() if isinstance(value, np.ndarray) else value)
        for name, value in settings.items()
        if isinstance(value, str | Real | tuple | np.ndarray)
    )


def _digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
