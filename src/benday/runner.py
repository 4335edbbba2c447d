"""Inference."""

from collections.abc import Iterable

from benday.batches import Batch
from benday.engine import Engine
from benday.ir.types import Array
from benday.onnx_io.model import Model, document_of
from benday.patterns.selection import Patterns
from benday.report.plan import Plan
from benday.training.recipe import Request, recipe_for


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
        document = document_of(model)
        self._engine = Engine(recipe_for(document, document.parameter_names), document, patterns, threads)
        self._request = Request(
            "run", self._engine.output_names(document.outputs if outputs is None else outputs, "outputs")
        )
        self._engine.required_inputs(self._request)  # lists unsupported ops now

    def run(self, batch: Batch) -> dict[str, Array]:
        """Name to array, for each output. A new shape compiles once."""
        return self._engine.run(self._request, batch)

    def plan(self, batch: Batch) -> Plan:
        """The plan for this batch's shapes. It builds no kernels and allocates no arena."""
        return self._engine.plan(self._request, batch)

    def _profile(self, batch: Batch) -> Array:
        return self._engine.profile(self._request, batch, None)
