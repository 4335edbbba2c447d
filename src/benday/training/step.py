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
from benday.ir.types import FLOAT32, FLOAT64, UINT64, Array, DType, Type
from benday.ops.arrays.random import derive_key
from benday.ops.compose import cast, where, zeros_like
from benday.ops.control_flow.checks import check_finite
from benday.training.accumulation import build_in_parts
from benday.training.micro_batch import LOSS_SCALE, TERMS, Part, Surroundings, build_part, mean_divisor
from benday.training.optimizers.update import Update, clipping_factor, reduced, scaled
from benday.training.parallel.buckets import all_reduce
from benday.training.scaling import after_step
from benday.training.step_spec import (
    CARRIED,
    DRAWS,
    GRADIENT,
    METRIC,
    SCALE,
    SEED,
    STEPS,
    Recipe,
    Request,
    SlotKey,
)


class Feed(NamedTuple):
    """Where an input of the graph comes from."""

    #: "coefficients" has a row of the optimizer's numbers for each group, and "terms" is how many the loss has.
    #: A weight that is "gathered" is an input only until `gather_weights` has run.
    source: Literal["batch", "state", "frozen", "gathered", "coefficients", "terms"]
    name: str = ""  # of the batch's array, of the weight, of the counter, or of the coefficients' type
    slot: str = "weight"  # for the state: what it holds

    @property
    def key(self) -> SlotKey:
        return self.slot, self.name

    @property
    def is_stored(self) -> bool:
        return self.source in ("state", "frozen")


@dataclass
class Program:
    """A graph whose outputs are the results, then any checks, then the next value of each slot in `updated`."""

    graph: Graph
    feeds: list[Feed]
    results: list[str]
    updated: list[SlotKey]
    terms: float  # of the loss, on this rank. The "terms" feed is their sum over the ranks.
    has_gradients: bool


def build_program(
    recipe: Recipe,
    request: Request,
    types: Mapping[str, Type],
    known: Mapping[str, Array],
    simplify: Callable[[Graph], None] = Graph.prune,
) -> Program:
    """`types` are those of the batch's arrays, and `known` holds the ones whose values decide a shape.

    `simplify` is run on the forward graph, before autodiff.
    """
    recipe = replace(recipe, loss=request.loss) if request.loss else recipe
    return _StepBuilder(recipe, request, types, known).build(simplify)


class _StepBuilder:
    def __init__(self, recipe: Recipe, request: Request, types: Mapping[str, Type], known: Mapping[str, Array]) -> None:
        self.recipe, self.request, self.types, self.known = recipe, request, types, known
        self.graph = Graph()

        self.fed: dict[Feed, Tensor] = {}
        self.results: dict[str, Tensor] = {}
        self.checks: list[Tensor] = []
        self.following: dict[SlotKey, Tensor] = {}

    def feed(self, source: Feed, type: Type, name: str) -> Tensor:
        if source not in self.fed:
            self.fed[source] = self.graph.add_input(type, name)
        return self.fed[source]

    def state(self, key: SlotKey) -> Tensor:
        name = key[1] if key[0] == "weight" and not self.recipe.is_divided(key) else ":".join(key)
        return self.feed(Feed("state", key[1], key[0]), self.recipe.state[key], name)

    def weight(self, name: str) -> Tensor:
        recipe, is_frozen = self.recipe, ("weight", name) not in self.recipe.state
        if recipe.is_divided(("weight", name)):
            tensor, is_frozen = self.feed(Feed("gathered", name), recipe.whole_type(name), name), True
        elif is_frozen:
            tensor = self.feed(Feed("frozen", name), recipe.frozen_type(name), name)
        else:
            tensor = self.state(("weight", name))
        tensor.is_frozen, tensor.is_parameter = is_frozen, name not in recipe.statistics or name in recipe.trained
        return tensor

    def coefficients(self, dtype: DType) -> Tensor:
        assert self.recipe.optimizer is not None
        shape = (len(self.recipe.groups), len(self.recipe.optimizer.COEFFICIENTS))
        return self.feed(Feed("coefficients", dtype.name), Type(shape, dtype), "hyperparameters")

    def outer(self, name: str) -> Tensor:
        """A tensor that no node produces."""
        if name == TERMS:
            return self.feed(Feed("terms"), Type((), FLOAT64), "terms of the loss")
        if name == LOSS_SCALE:
            return self.state(SCALE)
        if name in self.recipe.carried:
            return self.state((CARRIED, name))
        if name in self.types and name not in self.known:
            return self.feed(Feed("batch", name), self.types[name], name)
        if name in self.recipe.weights and name not in self.known:
            return self.weight(name)
        constant = self.graph.constant(self.known[name] if name in self.known else self.recipe.network.constants[name])
        constant.names.append(name)
        return constant

    def key(self) -> Tensor:
        key = derive_key(self.state(SEED), cast(self.state(DRAWS), UINT64))
        return derive_key(key, key.like(self.recipe.rank)) if self.recipe.rank else key

    def build(self, simplify: Callable[[Graph], None]) -> Program:
        recipe, request, graph = self.recipe, self.request, self.graph
        whole = Surroundings(graph, self.outer, self.key, simplify, self.rows, is_whole_batch=recipe.ranks == 1)
        build = partial(build_part, recipe, request, {**self.types, **self.known}.keys())
        part, gradients = self._parts(build, whole)
        self.results |= part.outputs
        for name in (name for name in recipe.carried if NEXT + name in self.results):
            self.state((CARRIED, name))  # it has a place, even if this call does not read it
            self.following[CARRIED, name] = self.results.pop(NEXT + name)
        if request.with_loss:
            self._finish_batch(part, gradients)
        if request.purpose != "step" and recipe.involves_all(request):
            self._agree()
        if any(feed.key == DRAWS for feed in self.fed) and request.purpose in ("run", "step"):
            with graph.scoped(Scope("count of draws", "update", "update")):
                self.following[DRAWS] = self.state(DRAWS) + 1
        possible = dict.fromkeys(("loss", *request.outputs, *self.results))
        names = [name for name in possible if name in self.results]
        graph.add_outputs([*(self.results[name] for name in names), *self.checks, *self.following.values()])
        for tensor in graph.outputs[: len(names)]:
            tensor.is_requested = True
        for watch in [op for each in graph.with_regions() for op in each.ops if op.type == "Watch"]:
            watch.graph.substitute(watch.output, watch.inputs[0])
            watch.graph.remove(watch)
        graph.prune()
        return Program(graph, list(self.fed), names, list(self.following), part.terms, request.has_gradients)

    def _parts(self, build: Callable[[Surroundings], Part], whole: Surroundings) -> tuple[Part, dict[str, Tensor]]:
        """All micro-batches joined, and for a step the gradients to update by."""
        recipe, graph, is_step = self.recipe, self.graph, self.request.purpose == "step"
        if recipe.micro_batches == 1 or not recipe.shards_weights:
            part = build_in_parts(build, whole, recipe, self.types) if recipe.micro_batches > 1 else build(whole)
            return part, reduced(recipe, graph, part.gradients) if is_step else {}
        # No rank may hold all weights or gradients, so each part gathers and reduces for itself.
        of_parts: list[Mapping[str, Tensor]] = []
        part = build_in_parts(build, whole, recipe, self.types, of_parts.append)
        nothing = {name: zeros_like(each) for name, each in of_parts[0].items()}
        sums: dict[str, Tensor] = {}
        for gradients in [*of_parts, *[nothing] * (recipe.micro_batches - len(of_parts))] if is_step else ():
            for name, piece in reduced(recipe, graph, gradients).items():
                with graph.scoped(piece.producer.scope if piece.producer else None):
                    sums[name] = sums[name] + piece if name in sums else piece
        return part, sums

    def _agree(self) -> None:
        with self.graph.scoped(Scope("all ranks", "update", "update")):
            self.graph.emit("Agree")

    def _finish_batch(self, part: Part, summed: Mapping[str, Tensor]) -> None:
        """The loss and the gradients as they are for the whole batch, over all ranks; then the update."""
        recipe, graph, purpose = self.recipe, self.graph, self.request.purpose
        asked = [each.removeprefix(GRADIENT) for each in self.request.outputs if each.startswith(GRADIENT)]
        gradients = {name: part.gradients.get(name) or zeros_like(part.sources[name]) for name in asked}
        with graph.scoped(name="loss", context="micro_batch" if part.is_whole_batch else "update"):
            sums = all_reduce(part.sums, {}) if recipe.ranks > 1 else part.sums
            count = mean_divisor(sums["count"]) if recipe.is_mean else sums["count"].like(1)
            loss = sums["total"] / count
            may_be_infinite = purpose == "evaluate" or (purpose == "step" and recipe.scaling)
            self.results["loss"] = loss if may_be_infinite else check_finite(loss, "The loss")
            self._add_metrics(part, sums)
            factor = (
                cast(self.outer(TERMS), count.dtype) / count if recipe.is_mean and not part.is_whole_batch else None
            )
            if recipe.scaling:
                factor = (factor or count.like(1)) / cast(self.outer(LOSS_SCALE), count.dtype)
        with graph.scoped(Scope("requested gradients", "backward", "update")):
            if recipe.ranks > 1:
                gradients |= all_reduce(
                    {name: gradients[name] for name in asked if name in recipe.weights}, recipe.orders
                )
            for name, gradient in gradients.items():
                self.results[GRADIENT + name] = scaled(gradient, factor)
        if purpose == "step":
            with graph.scoped(Scope("all gradients", "update", "update")):
                self._update(part, summed, loss, factor)

    def _add_metrics(self, part: Part, sums: Mapping[str, Tensor]) -> None:
        totals = {name.removeprefix(METRIC): total for name, total in sums.items() if name.startswith(METRIC)}
        for name in totals.keys() & set(self.request.outputs):
            raise InputError(f"The loss function's metric {name!r} has the name of an output. Give it another.")
        if part.reports_count:
            self.results["count"] = sums["count"]
        for name, total in totals.items():
            self.results[name] = total / cast(mean_divisor(sums["count"]), total.dtype)

    def _averaged(self, statistics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Over the ranks that have any rows."""
        if not statistics:
            return {}
        own = statistics if self.rows else {name: zeros_like(each) for name, each in statistics.items()}
        sums = all_reduce(own | {"": self.graph.constant(bool(self.rows), FLOAT32)}, {})
        return {name: sums[name] / cast(sums[""], each.dtype) for name, each in statistics.items()}

    @property
    def rows(self) -> int:
        return next((each.shape[0] for each in self.types.values() if each.shape), 1)

    def _update(self, part: Part, summed: Mapping[str, Tensor], loss: Tensor, factor: Tensor | None) -> None:
        recipe, update = self.recipe, Update(self.recipe, self.graph, self.state, self.coefficients)
        gradients = {name: summed[name] for name in recipe.trainable if name in summed}
        probe = None  # it is finite only if all gradients are
        if recipe.clip_norm is not None:
            probe = update.sum_over(gradients, lambda each: scaled(each, factor).apply("Pow", 2)).apply("Sqrt")
            factor = scaled(clipping_factor(probe, recipe.clip_norm), factor)
        elif recipe.scaling or recipe.micro_batches > 1 or recipe.ranks > 1:
            probe = update.sum_over(gradients, lambda each: each * 0)
        is_finite = None
        if probe and recipe.scaling:
            is_finite = ((probe + cast(loss, probe.dtype)) * 0).apply("Equal", 0)
            self.following, check = after_step(is_finite, recipe.scaling == "dynamic", self.state)
            self.checks.append(check)
        elif probe:
            self.checks.append(check_finite(probe, "A gradient" if recipe.clip_norm is None else "The gradients' norm"))

        def unless_skipped(new: Tensor, old: Tensor) -> Tensor:
            return where(is_finite, new, old) if is_finite else new

        statistics = part.statistics
        if recipe.ranks > 1:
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
