"""A model's main call, ready to be planned. Only running it needs the weights."""

from dataclasses import dataclass
from pathlib import Path

from benday.distributed.replicas import Replicas
from benday.formats.onnx.document import Document
from benday.report.plan import Plan
from benday.runtime.batches import Batch
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.recipes import store_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.training.recipe import Request


@dataclass(frozen=True)
class Call:
    validator: InputValidator
    compiler: Compiler
    request: Request

    def __post_init__(self) -> None:
        self.validator.required_inputs(self.request)  # lists unsupported ops now

    def plan(self, batch: Batch) -> Plan:
        return self.compiler.plan(self.request, self.validator.arrays(self.request, batch), self.validator.names)

    def engine(self, document: Document, replicas: Replicas | None = None, offload: Path | None = None) -> Engine:
        store = store_for(self.compiler.recipe, document, self.compiler.backend, offload)
        return Engine(self.validator, self.compiler, store, replicas)
