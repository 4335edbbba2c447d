"""Makes the images of one recipe, within its memory limit."""

from collections.abc import Collection, Hashable, Mapping

from benday.api.pipeline import Compilation, Compiled, compile_within
from benday.api.probing import knowing, types_of
from benday.api.room import check_tensors, too_large
from benday.api.selection import Patterns, resolve
from benday.backends.backend import Backend
from benday.backends.image import Image
from benday.base.sizes import format_bytes
from benday.ir.network import CACHE_SWITCH
from benday.ir.types import Array
from benday.planning.planner import Options
from benday.report.plan import Plan
from benday.training.recipe import Recipe, Request

Arrays = Mapping[str, Array]


class Compiler:
    def __init__(self, recipe: Recipe, patterns: Patterns, backend: Backend) -> None:
        self.recipe, self.patterns, self.backend = recipe, patterns, backend
        self._rules, switches = resolve(patterns)
        self._options = Options(backend.target, fuse="Fuse" in switches, in_place="InPlace" in switches)
        #: The inputs whose values decide a shape. Compiles find more of them.
        self.decisive = {CACHE_SWITCH} & set(recipe.network.inputs)
        self._planned: dict[Hashable, Compiled] = {}  # the last plan, which its first call need not make again

    def kind_of(self, request: Request, arrays: Arrays) -> Hashable:
        """Calls of one kind run the same image."""
        described = ((n, a.shape, a.dtype, a.tobytes() if n in self.decisive else None) for n, a in arrays.items())
        return request, *described

    def compile(self, request: Request, arrays: Arrays, limit: int | None = None) -> Compiled:
        """Within `limit` if that can be done."""

        def build(known: dict[str, Array]) -> Compiled:
            given = Compilation(self.recipe, request, types_of(arrays), known, self._rules, self._options, self.backend)
            return compile_within(given, limit)

        return knowing(build, arrays, self.decisive)

    def _fitted(self, request: Request, arrays: Arrays) -> Compiled:
        limit = self.recipe.memory_limit
        compiled = self.compile(request, arrays, limit)
        if limit is not None and compiled.image.total_bytes > limit:
            raise too_large(self.recipe, f"memory_limit is {format_bytes(limit)}", compiled.image)
        return compiled

    def plan(self, request: Request, arrays: Arrays, names: Collection[str]) -> Plan:
        compiled = self._fitted(request, arrays)
        self._planned = {self.kind_of(request, arrays): compiled}
        return Plan(compiled.schedule, compiled.image, self._options.in_place, compiled.applied, names)

    def image(self, request: Request, arrays: Arrays, room: int) -> Image:
        """One that takes at most `room`."""
        compiled = self._planned.pop(self.kind_of(request, arrays), None) or self._fitted(request, arrays)
        if (needed := compiled.image.total_bytes) > room:
            problem = f"This plan needs {format_bytes(needed)}, and the machine has room for {format_bytes(room)}"
            raise too_large(self.recipe, problem, self.compile(request, arrays, room).image)
        check_tensors(compiled.program.graph)
        return compiled.image
