"""The one runtime. `Trainer`, `Runner` and generation are views of it."""

import gc
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.device import Allocation, LoadedExecutable, Stream
from benday.backends.executable import Executable, Place
from benday.backends.store import StoreLayout, WeightStore
from benday.base.errors import InputError
from benday.base.mapped import require_unchanged
from benday.base.platforms import return_freed_memory
from benday.base.progress import activity
from benday.base.sizes import ceil_divide
from benday.distributed.replicas import Replicas
from benday.formats.onnx.own_ops import OWN_OPS
from benday.ir.types import BOOL, INT64, Array, DType, widened
from benday.models.model import Model
from benday.report.plan import Plan
from benday.runtime.batches import Batch, first_of_series
from benday.runtime.compiling.available_memory import available_for
from benday.runtime.compiling.compiler import Arrays, Compiler
from benday.runtime.compiling.step_specs import store_for
from benday.runtime.input_validation import InputValidator
from benday.runtime.transfers import Transfers
from benday.training.step import Feed
from benday.training.step_spec import STEPS, EntryPoint, StateKey, StepSpec

MOST_LOADED_EXECUTABLES = 128
PROFILED_RUNS = 5


class CheckedBatch(NamedTuple):
    """A batch that is ready to run."""

    loaded_executable: LoadedExecutable
    arrays: Batch
    steps: int


class Engine:
    """Runs a model's entry points over one weight store and one arena, compiling each for the shapes of its batch.

    Not thread-safe: the caller holds the lock.
    """

    store: WeightStore
    #: It grows to the largest executable that has run. Nothing in it outlives a call.
    arena: Allocation

    def __init__(
        self,
        validator: InputValidator,
        compiler: Compiler,
        store: WeightStore | None = None,
        replicas: Replicas | None = None,
    ) -> None:
        """Without a `store` it can only plan, until `load_weights` makes one."""
        self.validator, self.compiler, self.replicas = validator, compiler, replicas
        self._loaded: dict[Hashable, LoadedExecutable] = {}  # the most recently used last
        self._last: tuple[object, LoadedExecutable] | None = None
        #: Once one executable streams the frozen weights, all do: the arena has the size of the largest.
        self.streams = False
        self.seconds_compiling = 0.0  # in all, so that an estimate of speed can leave them out
        if store:
            self.store = store
            self.release_arena()

    @property
    def step_spec(self) -> StepSpec:
        return self.compiler.step_spec

    @property
    def is_short_of_memory(self) -> bool:
        return self.streams or self.step_spec.memory_limit is not None

    def load_weights(self, model: Model, offload: Path | None = None) -> None:
        """Make the weight store from the model's arrays. `offload` is a folder for the optimizer's state."""
        with activity("Reading the weights"):
            self.store = store_for(self.step_spec, model, self.compiler.backend, offload)
        self.release_arena()

    def set_step_spec(self, step_spec: StepSpec) -> None:
        """Compile anew from now on, for another form of the update. New optimizer state starts at zero."""
        backend, store = self.compiler.backend, self.store
        if step_spec.state_tensors != self.step_spec.state_tensors:
            store = store.with_new_state(StoreLayout.of(step_spec, backend.target.alignment))
            for key in self.step_spec.state:
                store.write(key, self.store.read(key))
        self.compiler, self.store = Compiler(step_spec, self.compiler.patterns, backend), store
        self._loaded, self._last = {}, None
        self.release_arena()

    def counter(self, key: StateKey) -> Any:
        """Return one of the store's counters as a Python number."""
        return self.store.read(key).item()

    def release_arena(self) -> None:
        """Free the memory for activations, until the next call needs it."""
        self.arena = self.store.device.allocate(0)

    def _arena_for(self, executable: Executable) -> Allocation:
        if self.arena.size < executable.arena_bytes:
            self.release_arena()  # a card may have no room for both
            self.arena = self.store.device.allocate(executable.arena_bytes)
        return self.arena

    def plan(self, entry_point: EntryPoint, batch: Batch) -> Plan:
        with activity("Planning"):
            return self.compiler.plan(entry_point, self.validator.arrays(entry_point, batch), self.validator.names)

    def load(self, entry_point: EntryPoint, arrays: Arrays) -> LoadedExecutable:
        """Return the loaded executable for arrays that the validator has checked, and compile it if need be."""
        loaded_executable = self._loaded.pop(self.compiler.kind_of(entry_point, arrays), None)
        if loaded_executable is None:
            with activity("Compiling") as compiling:
                self.store.device.prepare()
                if self.is_short_of_memory:
                    self.release_arena()  # so that the passes' memory does not come on top of it
                executable = self.compiler.executable(
                    entry_point, arrays, available_for(entry_point, self.store, self.arena.size)
                )
                loaded_executable = self.store.device.load(executable)
                self.streams |= executable.streams
            if self.is_short_of_memory:
                gc.collect()  # graphs and module trees have cycles, and a dropped model's holds its arrays
            return_freed_memory()  # that of the passes and of reading the data, before the arena is touched
            self.seconds_compiling += compiling.seconds_elapsed
            if len(self._loaded) >= MOST_LOADED_EXECUTABLES:
                del self._loaded[next(iter(self._loaded))]
        self._loaded[self.compiler.kind_of(entry_point, arrays)] = loaded_executable
        return loaded_executable

    def _require_unchanged(self) -> None:
        require_unchanged(self.store.files, keeps_pages=not self.is_short_of_memory)

    def _require_usable(self, entry_point: EntryPoint) -> None:
        self._require_unchanged()
        self.store.require_intact()
        if self.store.file and entry_point.purpose == "step":
            self.store.file.require_own()

    def _check(self, entry_point: EntryPoint, batch: Batch, in_series: bool = False) -> CheckedBatch:
        self._require_usable(entry_point)
        arrays = self.validator.arrays(entry_point, batch, in_series)
        loaded_executable = self.load(entry_point, first_of_series(arrays) if in_series else arrays)
        for name in self.compiler.static_arguments.intersection(arrays) if in_series else ():
            if np.any(arrays[name] != arrays[name][0]):
                raise InputError(f"The values of {name!r} decide a shape, so they must be the same in all steps.")
        return CheckedBatch(loaded_executable, arrays, len(next(iter(arrays.values()))) if in_series else 1)

    def _check_unless_as_before(self, entry_point: EntryPoint, batch: Batch) -> CheckedBatch:
        """Check a batch, unless it is of the same kind as the last. That would be a tenth of a small model's step."""
        is_plain = type(batch) is dict and all(type(value) is np.ndarray for value in batch.values())
        if not is_plain or self.compiler.static_arguments:
            return self._check(entry_point, batch)
        kind = entry_point, [(name, array.shape, array.dtype) for name, array in batch.items()], *OWN_OPS.values()
        if self._last and self._last[0] == kind:
            self._require_usable(entry_point)
            return CheckedBatch(self._last[1], batch, 1)
        checked = self._check(entry_point, batch)
        if all(array is batch.get(name) for name, array in checked.arrays.items()):
            self._last = kind, checked.loaded_executable
        return checked

    def _begin(self, entry_point: EntryPoint, batch: Batch, in_series: bool = False) -> tuple[CheckedBatch, Transfers]:
        """Check the batch and prepare the call. Where ranks work together, it succeeds on all or raises on all."""
        step_spec = self.compiler.step_spec
        replicas = self.replicas if step_spec.involves_all(entry_point) else None
        try:
            ready = (
                self._check(entry_point, batch, True) if in_series else self._check_unless_as_before(entry_point, batch)
            )
        except Exception as error:
            if replicas:
                replicas.agree(failure=error)
            raise
        self.store.streams = self.streams and (bool(self.store.layout.mapped) or not self.store.device.is_host)
        return ready, Transfers(
            ready.loaded_executable.executable, self.store, step_spec, entry_point, ready.steps, replicas
        )

    def run(
        self, entry_point: EntryPoint, batch: Batch, coefficients: ArrayLike = (), seconds: Array | None = None
    ) -> dict[str, Array]:
        (loaded_executable, arrays, _), transfers = self._begin(entry_point, batch)
        executable, others = loaded_executable.executable, {"coefficients": coefficients, "terms": transfers.terms}
        try:
            with transfers:
                inputs = [
                    arrays[feed.name] if feed.source == "batch" else others[feed.source]
                    for feed, _ in executable.inputs
                ]
                results = loaded_executable.run(self._arena_for(executable), self.store, transfers, inputs, seconds)
            return self.validator.with_texts(results)
        finally:
            self._require_unchanged()

    def profile(self, entry_point: EntryPoint, batch: Batch, coefficients: ArrayLike = ()) -> Array:
        """Return the median seconds of each kernel and transfer, in the plan's order. A step's updates are made."""
        seconds = np.zeros((PROFILED_RUNS, len(self._check(entry_point, batch).loaded_executable.executable.tasks)))
        for row in seconds:
            self.run(entry_point, batch, coefficients, row)
        return np.asarray(np.median(seconds, axis=0))

    def run_series(
        self,
        entry_point: EntryPoint,
        batches: Batch,
        coefficients: Callable[[int], Array],
        keep: Literal["final", "sum"] | int,
    ) -> dict[str, Array]:
        """Run a step for each entry of the batches' leading axis.

        `coefficients` gives the optimizer's numbers for so many updates. A number as `keep` keeps every Nth result.
        """
        (loaded_executable, arrays, steps), transfers = self._begin(entry_point, batches, in_series=True)
        executable, period = loaded_executable.executable, steps if isinstance(keep, str) else keep

        def stream(feed: Feed, place: Place) -> Stream:
            if feed.source == "coefficients":
                return Stream(coefficients(steps).astype(place.dtype), place, counter=STEPS)
            rows = arrays[feed.name] if feed.source == "batch" else np.full(steps, transfers.terms, place.dtype)
            return Stream(np.require(rows, requirements=["C", "A"]), place)

        def rows_for(place: Place) -> Array:
            dtype = _summed(place.dtype) if keep == "sum" else place.dtype
            return np.zeros((ceil_divide(steps, period), *place.shape), dtype)

        try:
            with transfers:
                kept = {name: rows_for(place) for name, place in executable.results.items()}
                inputs = [stream(feed, place) for feed, place in executable.inputs if place.size]
                results = [
                    Stream(kept[name], place, period) for name, place in executable.results.items() if place.size
                ]
                arena = self._arena_for(executable)
                loaded_executable.run_series(arena, self.store, transfers, steps, inputs, results, keep == "sum")
        finally:
            self._require_unchanged()
        kept = {name: rows[0, ...] if isinstance(keep, str) else rows[: steps // period] for name, rows in kept.items()}
        return kept if keep == "sum" else self.validator.with_texts(kept)


def _summed(dtype: DType) -> DType:
    return INT64 if dtype == BOOL else widened(dtype)
