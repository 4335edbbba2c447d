"""Builds and prints each distinct kernel once. A model's layers differ only in where their operands lie."""

from collections.abc import Hashable

from benday.backends.codegen.c_source import function_body
from benday.backends.codegen.placing import Placed
from benday.backends.commands import Launch
from benday.backends.cpu.kernels import build_procedure
from benday.backends.cpu.tuning import Tuning
from benday.ir.target import Target
from benday.planning.schedule import Entry


class KernelBuilder:
    """Turns a schedule's entries into launches, and reuses the source of an equal kernel."""

    def __init__(self, tuning: Tuning, target: Target) -> None:
        self._tuning, self._target = tuning, target
        #: Each launch, and which of its entry's accesses its operands are.
        self._built: dict[Hashable, tuple[Launch, list[int]]] = {}

    def launch(self, entry: Entry) -> Launch:
        placed = Placed(entry)
        if (key := placed.description()) not in self._built:
            procedure, pointers = build_procedure(placed.nodes, placed.stored, self._tuning, self._target)
            launch = Launch(function_body(procedure), (), procedure.arguments, procedure.tasks, procedure.scratch_bytes)
            self._built[key] = launch, list(map(placed.position_of, pointers))
        launch, positions = self._built[key]
        operands = list(map(placed.operand_at, positions))
        return Launch(launch.source, operands, launch.arguments, launch.tasks, launch.scratch_bytes)
