"""What `Trainer` and `Runner` share: one state, one arena, and a compile for each kind of call and shape."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benday.arguments import whole_number
from benday.batches import Batch, as_numbers, check_present, check_shapes, converted, first_of_series, require_mapping
from benday.errors import InputError, MemoryLimitError, suggest
from benday.ir.types import Array, Type
from benday.onnx_io.document import Document
from benday.onnx_io.protos import needed_nodes, signature_of, tensor_names
from benday.onnx_io.support import check_supported
from benday.patterns.selection import Patterns, resolve
from benday.pipeline import Compiled, Job, compile_call, compile_within
from benday.planning.planner import Options
from benday.probing import CACHE_SWITCH, knowing, types_of
from benday.report.plan import Plan
from benday.report.sizes import format_bytes
from benday.runtime.executable import Executable
from benday.runtime.memory import Arena, State
from benday.runtime.replicas import Replicas
from benday.runtime.series import Stream, sum_dtype
from benday.runtime.system import available_bytes, physical_bytes
from benday.runtime.toolchain import usable_cores
from benday.training.losses import Loss, tensor_name
from benday.training.parts import TERMS, wanted_tensors
from benday.training.recipe import GRADIENT, STEPS, Recipe, Request, SlotKey
from benday.training.step import Feed, Numbers

MOST_THREADS = 1024
MOST_CACHED_CALLS = 128
PROFILED_RUNS = 5


@dataclass(frozen=True)
class Call:
    executable: Executable
    feeds: list[Feed]  # those that are not state
    results: dict[str, Type]
    terms: float
    exchanged: list[int]  # the length of each collective


def _inputs(call: Call, arrays: dict[str, Array], numbers: Array | None) -> list[Any]:
    return [numbers if isinstance(feed, Numbers) else arrays[str(feed)] for feed in call.feeds]


class Engine:
    def __init__(
        self,
        recipe: Recipe,
        source: Document,
        patterns: Patterns | None,
        threads: int | None,
        replicas: Replicas | None = None,
    ) -> None:
        self.replicas = replicas
        self.recipe = recipe
        self.rules, switches = resolve(patterns)
        available = replicas.threads if replicas else usable_cores()
        threads = available if threads is None else whole_number("threads", threads, 1, MOST_THREADS)
        self.options = Options(threads, fuse="Fuse" in switches, in_place="InPlace" in switches)
        self.lock = threading.RLock()
        self.arena = Arena()
        self.state = self.new_state()
        for name in recipe.weights:
            self.state["weight", name][...] = source.arrays[name]
        self.names = dict.fromkeys(tensor_names(recipe.document.graph))
        self.signatures = {info.name: signature_of(info) for info in recipe.document.graph.input}
        self._required: dict[Request, list[str]] = {}
        self._defaulted = [name for name in self.signatures if name in recipe.document.roles]
        self._decisive = {CACHE_SWITCH} & set(self.signatures)  # the inputs whose values decide a shape
        self._calls: dict[object, Call] = {}
        self._planned: dict[object, Compiled] = {}  # the last plan, which its first call need not make again
        self._last: tuple[object, Call, Array] | None = None

    def new_state(self) -> State:
        def order(key: SlotKey, rank: int) -> Sequence[int]:
            return self.recipe.orders.get(key[1], range(rank)) if rank > 1 else range(rank)

        return State((key, type, order(key, len(type.shape))) for key, type in self.recipe.state.items())

    def recipe_changed(self) -> None:
        """Forget all compiles, and make room for any new slots."""
        self._calls.clear()
        self._planned.clear()
        self._last = None
        if self.state.slots.keys() != self.recipe.state.keys():
            grown = self.new_state()
            for key in self.state.slots:
                grown[key][...] = self.state[key]
            self.state = grown

    def output_names(self, outputs: Iterable[str] | str, argument: str, gradients: bool = False) -> tuple[str, ...]:
        given = [outputs] if isinstance(outputs, str) or not isinstance(outputs, Iterable) else outputs
        names = tuple(dict.fromkeys(tensor_name(each, f"An entry of {argument}") for each in given))
        for name in names:
            if (plain := name.removeprefix(GRADIENT) if gradients else name) not in self.names:
                raise InputError(f"{argument} names {plain!r}, which the model lacks. {suggest(plain, self.names)}")
        return names

    def required_inputs(self, request: Request) -> list[str]:
        """It also refuses a request that needs unsupported ops."""
        if request not in self._required:
            document, loss = self.recipe.document, self.recipe.loss
            labels = [loss.labels] if request.with_loss and isinstance(loss, Loss) and loss.labels else []
            wanted = [*wanted_tensors(self.recipe, request), *labels]
            check_supported(document, wanted, trains=request.purpose in ("step", "gradients"))
            read = needed_nodes(document.graph.node, wanted)[1]
            self._required[request] = [name for name in document.inputs if name in read]
            self._required[request] += [name for name in labels if name not in self.names]
        return self._required[request]

    def arrays(self, request: Request, batch: Batch, in_series: bool = False) -> dict[str, Array]:
        """The inputs that the request reads, checked and converted. In a series each has a leading axis of steps."""
        require_mapping(batch)
        names = self.required_inputs(request)
        check_present(batch, names)
        # ONNX lets a caller override an initializer that is also listed as an input.
        overridden = [name for name in self._defaulted if name in batch]
        if overridden and request.purpose != "run":
            raise InputError(f"The batch has {overridden[0]!r}, which is an initializer. Set it in trainer.parameters.")
        arrays = {}
        for name in (*names, *overridden):
            array, loss = as_numbers(name, batch[name]), self.recipe.loss
            is_label = name not in self.signatures and isinstance(loss, Loss)
            dtype = (
                loss.label_dtype(array.dtype) if isinstance(loss, Loss) and is_label else self.signatures[name].dtype
            )
            arrays[name] = converted(name, array, dtype)
        check_shapes(first_of_series(arrays) if in_series else arrays, self.signatures)
        return arrays

    def compile(self, request: Request, arrays: dict[str, Array], limit: int | None = None) -> Compiled:
        """Within `limit` if that can be done."""

        def build(known: dict[str, Array]) -> Compiled:
            job = Job(self.recipe, request, types_of(arrays), known, self.state, self.rules, self.options)
            return compile_call(job) if limit is None else compile_within(job, limit)

        return knowing(build, arrays, self._decisive)

    def _fitted(self, request: Request, arrays: dict[str, Array]) -> Compiled:
        limit = self.recipe.memory_limit
        compiled = self.compile(request, arrays, limit)
        if limit is not None and compiled.total_bytes > limit:
            raise self._too_large(f"memory_limit is {format_bytes(limit)}", compiled.total_bytes)
        return compiled

    def _check_machine(self, request: Request, arrays: dict[str, Array], total_bytes: int) -> None:
        """The optimizer's state takes no memory until the first step has touched it."""
        weights = sum(slot.size for key, slot in self.state.slots.items() if key[0] == "weight")
        untouched = 0 if self.state[STEPS] or request.purpose != "step" else self.state.size - weights
        room = available_bytes() + self.arena.block.size + self.state.size - untouched
        if total_bytes > room:
            problem = f"This plan needs {format_bytes(total_bytes)}, and the machine has room for {format_bytes(room)}"
            raise self._too_large(problem, self.compile(request, arrays, room).total_bytes)

    @staticmethod
    def _check_tensors(compiled: Compiled) -> None:
        """A tensor that is fused away takes no room, but computing one larger than the machine would take hours."""
        ops = (op for graph in compiled.program.graph.with_regions() for op in graph.ops)
        named = (each for op in ops for each in (*op.inputs, *op.outputs) if each.names)
        largest = max(named, key=lambda each: each.size, default=None)
        if largest and (size := largest.size * largest.dtype.itemsize) > physical_bytes():
            raise MemoryLimitError(
                f"The tensor {largest.name!r} is {largest.type}, which is {format_bytes(size)} and more than the "
                "machine's memory. Check the shapes that the model and the batch give it.",
                size,
            )

    def _too_large(self, problem: str, smallest: int) -> MemoryLimitError:
        remedies = "use a smaller batch"
        if self.recipe.optimizer:
            remedies = (
                "set memory_limit to that, or shrink the rest with a smaller batch, micro_batches or "
                "precision='bfloat16', and the state by freezing weights or with SGD"
            )
        return MemoryLimitError(
            f"{problem}. The smallest plan found takes {smallest:,} bytes ({format_bytes(smallest)}), of which "
            f"{format_bytes(self.state.size)} is weights and optimizer state. To go on, {remedies}.",
            smallest,
        )

    def profile(self, request: Request, batch: Batch, numbers: Array | None) -> Array:
        """The median seconds of each kernel and collective, in the plan's order. A step's updates are made."""
        with self.lock:
            call, arrays = self._prepare(request, batch, in_series=False)
            seconds = np.zeros((PROFILED_RUNS, call.executable.kernel_count))
            for row in seconds:
                call.executable.run(self.arena, self.state, _inputs(call, arrays, numbers), row)
        return np.asarray(np.median(seconds, axis=0))

    def plan(self, request: Request, batch: Batch) -> Plan:
        with self.lock:
            arrays = self.arrays(request, batch)
            compiled = self._fitted(request, arrays)
            self._planned = {self._key(request, arrays): compiled}
            return Plan(compiled.schedule, self.state.size, self.options, compiled.applied, self.names)

    def _key(self, request: Request, arrays: dict[str, Array]) -> object:
        described = ((n, a.shape, a.dtype, a.tobytes() if n in self._decisive else None) for n, a in arrays.items())
        return request, *described

    def call(self, request: Request, arrays: dict[str, Array]) -> Call:
        call = self._calls.pop(self._key(request, arrays), None)
        if call is None:
            compiled = self._planned.pop(self._key(request, arrays), None) or self._fitted(request, arrays)
            self._check_machine(request, arrays, compiled.total_bytes)
            self._check_tensors(compiled)
            program = compiled.program
            results = {name: tensor.type for name, tensor in zip(program.results, program.graph.outputs, strict=False)}
            feeds: list[Feed] = [feed for feed in program.feeds if not isinstance(feed, tuple)]
            inputs = zip(program.feeds, compiled.schedule.inputs, strict=True)
            places = [place for feed, place in inputs if not isinstance(feed, tuple)]
            exchanged = [
                entry.reads[0].logical.size for entry in compiled.schedule.entries if entry.kind == "collective"
            ]
            call = Call(
                Executable(
                    compiled.schedule,
                    places,
                    self.options.threads,
                    self.replicas,
                    request.purpose in ("step", "gradients"),
                ),
                feeds,
                results,
                program.terms,
                exchanged,
            )
            if len(self._calls) >= MOST_CACHED_CALLS:
                del self._calls[next(iter(self._calls))]
        self._calls[self._key(request, arrays)] = call  # last, as the most recently used
        return call

    def _prepare(self, request: Request, batch: Batch, in_series: bool) -> tuple[Call, dict[str, Array]]:
        """The compiled call and its inputs. Where the ranks must work together, all get them or all raise."""
        replicas = self.replicas if request.with_loss else None
        try:
            arrays = self.arrays(request, batch, in_series)
            call = self.call(request, first_of_series(arrays) if in_series else arrays)
        except Exception as error:
            if replicas:
                replicas.agree(failure=error)
            raise
        steps, terms = len(next(iter(arrays.values()))) if in_series else 1, call.terms
        if replicas:
            answers = replicas.agree(((request.purpose, steps, call.exchanged), terms))
            if any(not isinstance(each, tuple) or each[0] != answers[0][0] for each in answers):
                raise InputError("The ranks differ in their calls or numbers of steps. All must make the same calls.")
            terms = sum(each[1] for each in answers)
        return call, arrays | {TERMS: np.full((steps,) * in_series, terms, np.float64)}

    def _as_before(self, request: Request, batch: Batch) -> tuple[Call, dict[str, Array]] | None:
        """A batch of the same kind as the last needs no checks, which would be a tenth of a small model's step."""
        is_plain = type(batch) is dict and all(type(each) is np.ndarray for each in batch.values())
        if not is_plain or self.replicas or self._decisive:
            return None
        kind = request, [(name, array.shape, array.dtype) for name, array in batch.items()]
        if self._last and self._last[0] == kind:
            return self._last[1], {**batch, TERMS: self._last[2]}
        call, arrays = self._prepare(request, batch, in_series=False)
        if all(array is batch.get(name) for name, array in arrays.items() if name != TERMS):
            self._last = kind, call, arrays[TERMS]
        return call, arrays

    def run(self, request: Request, batch: Batch, numbers: Array | None = None) -> dict[str, Array]:
        with self.lock:
            call, arrays = self._as_before(request, batch) or self._prepare(request, batch, in_series=False)
            results = call.executable.run(self.arena, self.state, _inputs(call, arrays, numbers))
        pairs = zip(call.results.items(), results, strict=False)  # checks follow the results
        return {name: np.empty(*type) if array is None else array for (name, type), array in pairs}

    def run_series(
        self, request: Request, batches: Batch, numbers: Callable[[int], Array], keep: Literal["final", "sum"] | int
    ) -> dict[str, Array]:
        """`numbers` gives the optimizer's coefficients for so many updates. `keep` may be a period."""
        with self.lock:
            call, arrays = self._prepare(request, batches, in_series=True)
            steps = len(arrays[TERMS])
            for name in self._decisive.intersection(arrays):
                if np.any(arrays[name] != arrays[name][0]):
                    raise InputError(f"The values of {name!r} decide a shape, so they must be the same in all steps.")
            inputs = [
                Stream(numbers(steps).astype(feed.dtype), place, counter=self.state[STEPS])
                if isinstance(feed, Numbers)
                else Stream(np.require(arrays[str(feed)], requirements=["C", "A"]), place)
                for feed, place in zip(call.feeds, call.executable.inputs, strict=True)
                if place
            ]
            period = steps if isinstance(keep, str) else keep
            kept = {
                name: np.zeros((-(-steps // period), *shape), sum_dtype(dtype) if keep == "sum" else dtype)
                for name, (shape, dtype) in call.results.items()
            }
            places = zip(kept.values(), call.executable.results, strict=False)
            results = [Stream(rows, place, period) for rows, place in places if place]
            call.executable.run_series(self.arena, self.state, steps, inputs, results, keep == "sum")
        return {name: rows[0, ...] if isinstance(keep, str) else rows[: steps // period] for name, rows in kept.items()}
