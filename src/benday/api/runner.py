"""`Runner`, the public class for inference."""

import threading
from collections.abc import Iterable

from benday.api.selection import Patterns, checked_patterns
from benday.ir.types import Array, DType
from benday.models.model import Model, require_model
from benday.report.plan import Plan
from benday.runtime.batches import Batch
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.step_specs import step_spec_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint


class Runner:
    """Runs a model for inference. An ONNX file runs as ONNX defines it.

    Args:
        model: The model.
        outputs: The names of the tensors to return, which may be inner ones. The default is the model's outputs.
        patterns: As for `Trainer`.
        device: As for `Trainer`.
        threads: As for `Trainer`.
        memory_limit: As for `Trainer`.
    """

    def __init__(
        self,
        model: Model,
        *,
        outputs: Iterable[str] | None = None,
        patterns: Patterns | None = None,
        device: str = "cpu",
        threads: int | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        machine = Machine(device, threads, memory_limit)
        self._engine, self._entry_point = inference_engine(model, outputs, patterns, machine)
        self._engine.load_weights(model)
        self._lock = threading.RLock()

    def run(self, batch: Batch) -> dict[str, Array]:
        """Run the model on a batch, and return each output by name. A new shape compiles once."""
        with self._lock:
            return self._engine.run(self._entry_point, batch)

    def plan(self, batch: Batch) -> Plan:
        """Return the plan for this batch's shapes. This builds no kernels and allocates no arena."""
        with self._lock:
            return self._engine.plan(self._entry_point, batch)


def trial_runner(model: Model, output: str, device: str = "cpu") -> Runner:
    """Return a runner for a look at a model before its job begins. It streams mapped weights, as the job may."""
    runner = Runner(model, outputs=[output], device=device)
    runner._engine.streams = True
    return runner


def inference_engine(
    model: Model,
    outputs: Iterable[str] | None,
    patterns: Patterns | None,
    machine: Machine,
    low_precision: DType | None = None,
) -> tuple[Engine, EntryPoint]:
    """Return an engine that has no weights yet, and its entry point for those outputs."""
    model, backend = require_model(model), machine.backend(low_precision=low_precision)
    step_spec = step_spec_for(model, memory_limit=machine.limit_bytes, low_precision=low_precision)
    validator = InputValidator(model)
    entry_point = EntryPoint("run", validator.output_names(model.outputs if outputs is None else outputs, "outputs"))
    validator.required_inputs(entry_point)  # this lists unsupported ops now
    return Engine(validator, Compiler(step_spec, checked_patterns(patterns), backend)), entry_point
