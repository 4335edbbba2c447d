"""Makes the executables of one step spec, within its memory limit."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import TypeVar

from benday.backends.backend import Backend
from benday.backends.executable import Executable
from benday.base.options import option
from benday.base.sizes import format_bytes
from benday.formats.onnx.own_ops import OWN_OPS
from benday.ir.network import CACHE_SWITCH
from benday.ir.types import Array
from benday.planning.planner import Options
from benday.report.plan import Plan
from benday.runtime.compiling.available_memory import check_tensors, too_large
from benday.runtime.compiling.compile_cache import find_executable, keep_executable, key_of
from benday.runtime.compiling.pattern_set import PatternSet, resolve
from benday.runtime.compiling.pipeline import Compilation, Compiled, compile_call, compile_within, smallest_plan
from benday.runtime.compiling.probing import types_of, with_static_arguments
from benday.training.step_spec import EntryPoint, StepSpec

Arrays = Mapping[str, Array]
_Result = TypeVar("_Result")
#: A plan that has to shrink leaves this share of its arena's room free if it can, for batches and for Python.
SPARE_SHARE = 0.1


class Compiler:
    """Compiles the entry points of one step spec into executables, or finds them in the cache."""

    def __init__(self, step_spec: StepSpec, patterns: PatternSet, backend: Backend) -> None:
        self.step_spec, self.patterns, self.backend = step_spec, patterns, backend
        self._rules, switches = resolve(patterns)
        self._options = Options(
            backend.target, fuse="Fuse" in switches, in_place="InPlace" in switches, is_atomic=not step_spec.kv_cache
        )
        #: The inputs whose values decide a shape. Compiles find more of them.
        self.static_arguments = {CACHE_SWITCH} & set(step_spec.network.inputs)
        #: The last plan, which its first call need not make again.
        self._planned: dict[Hashable, Compiled] = {}

    def kind_of(self, entry_point: EntryPoint, arrays: Arrays) -> Hashable:
        """Calls of one kind run the same executable."""
        described = (
            (n, a.shape, a.dtype, a.tobytes() if n in self.static_arguments else None) for n, a in arrays.items()
        )
        return entry_point, *described, *OWN_OPS.values()

    def _with(self, work: Callable[[Compilation], _Result], entry_point: EntryPoint, arrays: Arrays) -> _Result:
        given = partial(
            Compilation, self.step_spec, entry_point, types_of(arrays), self._rules, self._options, self.backend
        )
        return with_static_arguments(lambda known: work(given(known)), arrays, self.static_arguments)

    def _fitted(self, given: Compilation) -> Compiled:
        limit = self.step_spec.memory_limit
        compiled = compile_within(given, limit)
        if limit is not None and compiled.executable.total_bytes > limit:
            raise too_large(self.step_spec, f"{option('memory_limit')} is {format_bytes(limit)}", compiled.executable)
        return compiled

    def compile(self, entry_point: EntryPoint, arrays: Arrays) -> Compiled:
        return self._with(self._fitted, entry_point, arrays)

    def plan(self, entry_point: EntryPoint, arrays: Arrays, names: Collection[str]) -> Plan:
        key, compiled = self._with(lambda given: (key_of(given), self._fitted(given)), entry_point, arrays)
        self._planned = {key or self.kind_of(entry_point, arrays): compiled}
        graph = compiled.program.graph
        return Plan(graph, compiled.schedule, compiled.executable, self._options.in_place, compiled.applied, names)

    def alternatives(self, entry_point: EntryPoint, arrays: Arrays) -> tuple[Compiled, Compiled, Compiled]:
        """Return the plans with no limit, within the step spec's, and with the least memory."""

        def compile_all(given: Compilation) -> tuple[Compiled, Compiled, Compiled]:
            planned = self._planned.get(key_of(given) or self.kind_of(entry_point, arrays)) or self._fitted(given)
            plain = compile_call(given) if planned.recomputation or planned.executable.streams else planned
            return plain, planned, smallest_plan(given, plain)

        return self._with(compile_all, entry_point, arrays)

    def executable(self, entry_point: EntryPoint, arrays: Arrays, available: int) -> Executable:
        """Return an executable that takes at most `available` bytes, from the cache or else newly compiled."""

        def find_or_compile(given: Compilation) -> Executable:
            key = key_of(given)
            planned = self._planned.pop(key or self.kind_of(entry_point, arrays), None)
            if key and (executable := find_executable(key)):
                return self._within(available, given, executable)
            compiled = planned or self._fitted(given)
            executable = self._within(available, given, compiled.executable)
            check_tensors(compiled.program.graph, available)
            if key:
                keep_executable(key, compiled.executable)
            return executable

        return self._with(find_or_compile, entry_point, arrays)

    def _within(self, available: int, given: Compilation, executable: Executable) -> Executable:
        """Return the executable if it fits the available memory, or else one that streams and recomputes to fit."""
        if executable.total_bytes <= available:
            return executable
        streaming = executable.streaming()
        spare = int(SPARE_SHARE * max(available - streaming.stored_bytes, 0))
        if self.backend.streams_cheaply and streaming.total_bytes <= available - spare:
            return streaming
        smaller = compile_within(given, available - spare).executable
        if smaller.total_bytes > available:
            needed, noun = format_bytes(executable.total_bytes), self.backend.noun
            problem = f"This plan needs {needed}, and {noun} has room for {format_bytes(available)}"
            raise too_large(self.step_spec, problem, smaller, can_raise_limit=False)
        return smaller
