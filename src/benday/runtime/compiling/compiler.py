"""Makes the images of one recipe, within its memory limit."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import TypeVar

from benday.backends.backend import Backend
from benday.backends.executable import Image
from benday.base.options import option
from benday.base.sizes import format_bytes
from benday.formats.onnx.own_ops import OWN_OPS
from benday.ir.network import CACHE_SWITCH
from benday.ir.types import Array
from benday.planning.planner import Options
from benday.report.plan import Plan
from benday.runtime.compiling.available_memory import check_tensors, too_large
from benday.runtime.compiling.compile_cache import find_image, keep_image, key_of
from benday.runtime.compiling.pattern_set import PatternSet, resolve
from benday.runtime.compiling.pipeline import Compilation, Compiled, compile_within
from benday.runtime.compiling.probing import types_of, with_static_arguments
from benday.training.step_spec import Recipe, Request

Arrays = Mapping[str, Array]
_Result = TypeVar("_Result")
#: A plan that has to shrink leaves this share of its arena's room free if it can, for batches and for Python.
SPARE_SHARE = 0.1


class Compiler:
    def __init__(self, recipe: Recipe, patterns: PatternSet, backend: Backend) -> None:
        self.recipe, self.patterns, self.backend = recipe, patterns, backend
        self._rules, switches = resolve(patterns)
        self._options = Options(
            backend.target, fuse="Fuse" in switches, in_place="InPlace" in switches, is_atomic=not recipe.carried
        )
        #: The inputs whose values decide a shape. Compiles find more of them.
        self.static_arguments = {CACHE_SWITCH} & set(recipe.network.inputs)
        #: The last plan, which its first call need not make again.
        self._planned: dict[Hashable, Compiled] = {}

    def kind_of(self, request: Request, arrays: Arrays) -> Hashable:
        """Calls of one kind run the same image."""
        described = (
            (n, a.shape, a.dtype, a.tobytes() if n in self.static_arguments else None) for n, a in arrays.items()
        )
        return request, *described, *OWN_OPS.values()

    def _with(self, work: Callable[[Compilation], _Result], request: Request, arrays: Arrays) -> _Result:
        given = partial(Compilation, self.recipe, request, types_of(arrays), self._rules, self._options, self.backend)
        return with_static_arguments(lambda known: work(given(known)), arrays, self.static_arguments)

    def _fitted(self, given: Compilation) -> Compiled:
        limit = self.recipe.memory_limit
        compiled = compile_within(given, limit)
        if limit is not None and compiled.image.total_bytes > limit:
            raise too_large(self.recipe, f"{option('memory_limit')} is {format_bytes(limit)}", compiled.image)
        return compiled

    def compile(self, request: Request, arrays: Arrays) -> Compiled:
        return self._with(self._fitted, request, arrays)

    def plan(self, request: Request, arrays: Arrays, names: Collection[str]) -> Plan:
        key, compiled = self._with(lambda given: (key_of(given), self._fitted(given)), request, arrays)
        self._planned = {key or self.kind_of(request, arrays): compiled}
        return Plan(compiled.schedule, compiled.image, self._options.in_place, compiled.applied, names)

    def image(self, request: Request, arrays: Arrays, available: int) -> Image:
        """Return an image that takes at most `room`: from the cache, or else compiled and kept there."""

        def find_or_compile(given: Compilation) -> Image:
            key = key_of(given)
            planned = self._planned.pop(key or self.kind_of(request, arrays), None)
            if key and (image := find_image(key)):
                return self._within(available, given, image)
            compiled = planned or self._fitted(given)
            image = self._within(available, given, compiled.image)
            check_tensors(compiled.program.graph)
            if key:
                keep_image(key, compiled.image)
            return image

        return self._with(find_or_compile, request, arrays)

    def _within(self, available: int, given: Compilation, image: Image) -> Image:
        """Return the image if it fits the available memory, or else one that recomputes activations to fit."""
        if image.total_bytes <= available:
            return image
        spare = int(SPARE_SHARE * max(available - image.stored_bytes, 0))
        smaller = compile_within(given, available - spare).image
        if smaller.total_bytes > available:
            needed, noun = format_bytes(image.total_bytes), self.backend.noun
            problem = f"This plan needs {needed}, and {noun} has room for {format_bytes(available)}"
            raise too_large(self.recipe, problem, smaller, can_raise_limit=False)
        return smaller
