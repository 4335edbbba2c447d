"""Inference."""

import threading
from collections.abc import Iterable

from benday.api.batches import Batch
from benday.api.compiler import Compiler
from benday.api.engine import Engine
from benday.api.intake import Intake
from benday.api.recipes import backend_for, recipe_for, store_for
from benday.api.selection import Patterns, checked_patterns
from benday.base.system import default_threads
from benday.ir.types import Array
from benday.models.model import Model, document_of
from benday.report.plan import Plan
from benday.training.recipe import Request


class Runner:
    """Runs a model as ONNX defines it. `outputs` may name any of its tensors; the default is its outputs."""

    def __init__(
        self,
        model: Model,
        *,
        outputs: Iterable[str] | None = None,
        patterns: Patterns | None = None,
        threads: int | None = None,
    ) -> None:
        self._engine, self._request = inference(model, outputs, patterns, threads)
        self._lock = threading.RLock()

    def run(self, batch: Batch) -> dict[str, Array]:
        """Name to array, for each output. A new shape compiles once."""
        with self._lock:
            return self._engine.run(self._request, batch)

    def plan(self, batch: Batch) -> Plan:
        """The plan for this batch's shapes. It builds no kernels and allocates no arena."""
        with self._lock:
            return self._engine.plan(self._request, batch)


def inference(
    model: Model, outputs: Iterable[str] | None = None, patterns: Patterns | None = None, threads: int | None = None
) -> tuple[Engine, Request]:
    document, backend = document_of(model), backend_for(threads, default_threads())
    recipe, intake = recipe_for(document), Intake(document)
    request = Request("run", intake.output_names(document.outputs if outputs is None else outputs, "outputs"))
    intake.required_inputs(request)  # lists unsupported ops now
    compiler = Compiler(recipe, checked_patterns(patterns), backend)
    return Engine(intake, compiler, store_for(recipe, document, backend)), request
