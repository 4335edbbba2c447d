"""Builds the one graph that a call runs: the model, and as needed its loss, its gradients and the update."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from benday.base.errors import InputError
from benday.base.options import option
from benday.ir.graph import Graph, Scope, Tensor
from benday.ir.network import NEXT
from benday.ir.target import Target
from benday.ir.types import FLOAT32, FLOAT64, UINT64, Array, DType, Type
from benday.ops.arrays.random import derive_key
from benday.ops.compose import cast, where, zeros_like
from benday.ops.control_flow.checks import check_finite
from benday.training.accumulation import build_micro_batches
from benday.training.micro_batch import (
    LOSS_SCALE,
    TERMS,
    MicroBatch,
    MicroBatchContext,
    build_micro_batch,
    mean_divisor,
)
from benday.training.optimizers.update import Update, clipping_factor, reduced, scaled
from benday.training.parallel.buckets import all_reduce
from benday.training.scaling import after_step
from benday.training.step_spec import (
    DRAWS,
    GRADIENT,
    KV_CACHE,
    METRIC,
    SCALE,
    SEED,
    STEPS,
    EntryPoint,
    StateKey,
    StepSpec,
)


class Feed(NamedTuple):
    """Where an input of the graph comes from."""

    #: "coefficients" has a row of the optimizer's numbers for each group, and "terms" is how many the loss has.
    #: A weight that is "gathered" is an input only until `gather_weights` has run.
    source: Literal["batch", "state", "frozen", "gathered", "coefficients", "terms"]
    name: str = ""  # of the batch's array, of the weight, of the counter, or of the coefficients' type
    slot: str = "weight"  # for the state, what it holds; for a rounded copy of a frozen weight, the name of its type

    @property
    def key(self) -> StateKey:
        return self.slot, self.name

    @property
    def is_stored(self) -> bool:
        return self.source in ("state", "frozen")


@dataclass
class Program:
    """A graph whose outputs are the results, then any checks, then the next value of each tensor in `updated`."""

    graph: Graph
    feeds: list[Feed]
    results: list[str]
    updated: list[StateKey]
    terms: float  # of the loss, on this rank. The "terms" feed is their sum over the ranks.
    has_gradients: bool

    def rounded_copy_of(self, tensor: Tensor, dtype: DType) -> Tensor | None:
        """If the tensor is a frozen weight, add an input for a copy of it that the device keeps in a 16-bit type."""
        if not tensor.is_frozen or tensor not in self.graph.inputs:
            return None
        feed = self.feeds[self.graph.inputs.index(tensor)]
        if feed.source != "frozen":
            return None
        self.feeds.append(feed._replace(slot=dtype.name))
        return self.graph.add_input(Type(tensor.shape, dtype), f"{tensor.name} (rounded)")


def build_program(
    step_spec: StepSpec,
    entry_point: EntryPoint,
    types: Mapping[str, Type],
    known: Mapping[str, Array],
    simplify: Callable[[Graph], None] = Graph.prune,
    target: Target | None = None,
) -> Program:
    """Build the graph of one entry point.

    `types` are those of the batch's arrays, and `known` holds the ones whose values decide a shape.
    `simplify` is run on the forward graph, before autodiff. The `target` has a say in which tensors take 16 bits.
    """
    step_spec = replace(step_spec, loss=entry_point.loss) if entry_point.loss else step_spec
    return _StepBuilder(step_spec, entry_point, types, known).build(simplify, target)


class _StepBuilder:
    """Collects the inputs, results, checks and next state of a `Program` while its graph is built."""

    def __init__(
        self, step_spec: StepSpec, entry_point: EntryPoint, types: Mapping[str, Type], known: Mapping[str, Array]
    ) -> None:
        self.step_spec, self.entry_point, self.types, self.known = step_spec, entry_point, types, known
        self.graph = Graph()

        self.fed: dict[Feed, Tensor] = {}
        self.results: dict[str, Tensor] = {}
        self.checks: list[Tensor] = []
        self.following: dict[StateKey, Tensor] = {}

    def feed(self, source: Feed, type: Type, name: str) -> Tensor:
        if source not in self.fed:
            self.fed[source] = self.graph.add_input(type, name)
        return self.fed[source]

    def state(self, key: StateKey) -> Tensor:
        name = key[1] if key[0] == "weight" and not self.step_spec.is_sharded(key) else ":".join(key)
        return self.feed(Feed("state", key[1], key[0]), self.step_spec.state[key], name)

    def weight(self, name: str) -> Tensor:
        step_spec, is_frozen = self.step_spec, ("weight", name) not in self.step_spec.state
        if step_spec.is_sharded(("weight", name)):
            tensor, is_frozen = self.feed(Feed("gathered", name), step_spec.whole_type(name), name), True
        elif is_frozen:
            tensor = self.feed(Feed("frozen", name), step_spec.frozen_type(name), name)
        else:
            tensor = self.state(("weight", name))
        tensor.is_frozen, tensor.is_parameter = is_frozen, name not in step_spec.statistics or name in step_spec.trained
        return tensor

    def coefficients(self, dtype: DType) -> Tensor:
        assert self.step_spec.optimizer is not None
        shape = (len(self.step_spec.groups), len(self.step_spec.optimizer.COEFFICIENTS))
        return self.feed(Feed("coefficients", dtype.name), Type(shape, dtype), "hyperparameters")

    def outer(self, name: str) -> Tensor:
        """Return the tensor of that name that no node produces: an input, a weight, state or a constant."""
        if name == TERMS:
            return self.feed(Feed("terms"), Type((), FLOAT64), "terms of the loss")
        if name == LOSS_SCALE:
            return self.state(SCALE)
        if name in self.step_spec.kv_cache:
            return self.state((KV_CACHE, name))
        if name in self.types and name not in self.known:
            return self.feed(Feed("batch", name), self.types[name], name)
        if name in self.step_spec.weights and name not in self.known:
            return self.weight(name)
        constant = self.graph.constant(
            self.known[name] if name in self.known else self.step_spec.network.constants[name]
        )
        constant.names.append(name)
        return constant

    def key(self) -> Tensor:
        key = derive_key(self.state(SEED), cast(self.state(DRAWS), UINT64))
        return derive_key(key, key.like(self.step_spec.rank)) if self.step_spec.rank else key

    def build(self, simplify: Callable[[Graph], None], target: Target | None) -> Program:
        step_spec, entry_point, graph = self.step_spec, self.entry_point, self.graph
        whole = MicroBatchContext(
            graph, self.outer, self.key, simplify, target, self.rows, is_whole_batch=step_spec.ranks == 1
        )
        build = partial(build_micro_batch, step_spec, entry_point, {**self.types, **self.known}.keys())
        part, gradients = self._parts(build, whole)
        self.results |= part.outputs
        for name in (name for name in step_spec.kv_cache if NEXT + name in self.results):
            self.state((KV_CACHE, name))  # it has a place, even if this call does not read it
            self.following[KV_CACHE, name] = self.results.pop(NEXT + name)
        if entry_point.with_loss:
            self._finish_batch(part, gradients)
        if entry_point.purpose != "step" and step_spec.involves_all(entry_point):
            self._agree()
        if any(feed.key == DRAWS for feed in self.fed) and entry_point.purpose in ("run", "step"):
            with graph.scoped(Scope("count of draws", "update", "update")):
                self.following[DRAWS] = self.state(DRAWS) + 1
        possible = dict.fromkeys(("loss", *entry_point.outputs, *self.results))
        names = [name for name in possible if name in self.results]
        graph.add_outputs([*(self.results[name] for name in names), *self.checks, *self.following.values()])
        for tensor in graph.outputs[: len(names)]:
            tensor.is_requested = True
        for watch in [op for region in graph.with_regions() for op in region.ops if op.type == "Watch"]:
            watch.graph.substitute(watch.output, watch.inputs[0])
            watch.graph.remove(watch)
        graph.prune()
        return Program(graph, list(self.fed), names, list(self.following), part.terms, entry_point.has_gradients)

    def _parts(
        self, build: Callable[[MicroBatchContext], MicroBatch], whole: MicroBatchContext
    ) -> tuple[MicroBatch, dict[str, Tensor]]:
        """Return all micro-batches joined, and for a step the gradients to update by."""
        step_spec, graph, is_step = self.step_spec, self.graph, self.entry_point.purpose == "step"
        if step_spec.micro_batches == 1 or not step_spec.shards_weights:
            part = (
                build_micro_batches(build, whole, step_spec, self.types)
                if step_spec.micro_batches > 1
                else build(whole)
            )
            return part, reduced(step_spec, graph, part.gradients) if is_step else {}
        # No rank may hold all weights or gradients, so each part gathers and reduces for itself.
        of_parts: list[Mapping[str, Tensor]] = []
        part = build_micro_batches(build, whole, step_spec, self.types, of_parts.append)
        nothing = {name: zeros_like(tensor) for name, tensor in of_parts[0].items()}
        sums: dict[str, Tensor] = {}
        for gradients in [*of_parts, *[nothing] * (step_spec.micro_batches - len(of_parts))] if is_step else ():
            for name, shard in reduced(step_spec, graph, gradients).items():
                with graph.scoped(shard.producer.scope if shard.producer else None):
                    sums[name] = sums[name] + shard if name in sums else shard
        return part, sums

    def _agree(self) -> None:
        with self.graph.scoped(Scope("all ranks", "update", "update")):
            self.graph.emit("Agree")

    def _finish_batch(self, part: MicroBatch, summed: Mapping[str, Tensor]) -> None:
        """Emit the loss and the gradients of the whole batch, over all ranks, and then the update."""
        step_spec, graph, purpose = self.step_spec, self.graph, self.entry_point.purpose
        asked = [name.removeprefix(GRADIENT) for name in self.entry_point.outputs if name.startswith(GRADIENT)]
        gradients = {name: part.gradients.get(name) or zeros_like(part.sources[name]) for name in asked}
        with graph.scoped(name="loss", context="micro_batch" if part.is_whole_batch else "update"):
            sums = all_reduce(part.sums, {}) if step_spec.ranks > 1 else part.sums
            count = mean_divisor(sums["count"]) if step_spec.is_mean else sums["count"].like(1)
            loss = sums["total"] / count
            may_be_infinite = purpose == "evaluate" or (purpose == "step" and step_spec.scaling)
            self.results["loss"] = loss if may_be_infinite else check_finite(loss, "The loss")
            self._add_metrics(part, sums)
            factor = (
                cast(self.outer(TERMS), count.dtype) / count if step_spec.is_mean and not part.is_whole_batch else None
            )
            if step_spec.scaling:
                factor = (factor or count.like(1)) / cast(self.outer(LOSS_SCALE), count.dtype)
        with graph.scoped(Scope("requested gradients", "backward", "update")):
            if step_spec.ranks > 1:
                gradients |= all_reduce(
                    {name: gradients[name] for name in asked if name in step_spec.weights}, step_spec.orders
                )
            for name, gradient in gradients.items():
                self.results[GRADIENT + name] = scaled(gradient, factor)
        if purpose == "step":
            with graph.scoped(Scope("all gradients", "update", "update")):
                self._update(part, summed, loss, factor)

    def _add_metrics(self, part: MicroBatch, sums: Mapping[str, Tensor]) -> None:
        totals = {name.removeprefix(METRIC): total for name, total in sums.items() if name.startswith(METRIC)}
        for name in totals.keys() & set(self.entry_point.outputs):
            raise InputError(f"The loss function's metric {name!r} has the name of an output. Give it another.")
        if part.reports_count:
            self.results["count"] = sums["count"]
        for name, total in totals.items():
            self.results[name] = total / cast(mean_divisor(sums["count"]), total.dtype)

    def _averaged(self, statistics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Average running statistics over the ranks that have any rows."""
        if not statistics:
            return {}
        own = statistics if self.rows else {name: zeros_like(statistic) for name, statistic in statistics.items()}
        sums = all_reduce(own | {"": self.graph.constant(bool(self.rows), FLOAT32)}, {})
        return {name: sums[name] / cast(sums[""], statistic.dtype) for name, statistic in statistics.items()}

    @property
    def rows(self) -> int:
        return next((tensor_type.shape[0] for tensor_type in self.types.values() if tensor_type.shape), 1)

    def _update(self, part: MicroBatch, summed: Mapping[str, Tensor], loss: Tensor, factor: Tensor | None) -> None:
        step_spec, update = self.step_spec, Update(self.step_spec, self.graph, self.state, self.coefficients)
        gradients = {name: summed[name] for name in step_spec.trainable if name in summed}
        probe = None  # it is finite only if all gradients are
        if step_spec.clip_norm is not None:
            probe = update.sum_over(gradients, lambda tensor: scaled(tensor, factor).apply("Pow", 2)).apply("Sqrt")
            factor = scaled(clipping_factor(probe, step_spec.clip_norm), factor)
        elif step_spec.scaling or step_spec.micro_batches > 1 or step_spec.ranks > 1:
            probe = update.sum_over(gradients, lambda tensor: tensor * 0)
        is_finite = None
        if probe and step_spec.scaling:
            is_finite = ((probe + cast(loss, probe.dtype)) * 0).apply("Equal", 0)
            self.following, check = after_step(is_finite, step_spec.scaling == "dynamic", self.state)
            self.checks.append(check)
        elif probe:
            self.checks.append(
                check_finite(probe, "A gradient" if step_spec.clip_norm is None else "The gradients' norm")
            )

        def unless_skipped(new: Tensor, old: Tensor) -> Tensor:
            return where(is_finite, new, old) if is_finite else new

        statistics = part.statistics
        if step_spec.ranks > 1:
            statistics = self._averaged(statistics)
            self._agree()
        self.following |= update.apply(gradients, factor, unless_skipped)
        for name, following in statistics.items():
            if ("weight", name) in self.following:
                raise InputError(
                    f"{name!r} is a running statistic, so it cannot train. Use {option('batch_norm', 'frozen')}."
                )
            self.following["weight", name] = unless_skipped(following, self.state(("weight", name)))
        self.following[STEPS] = unless_skipped(self.state(STEPS) + 1, self.state(STEPS))
