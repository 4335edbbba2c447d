"""Builds the one graph that a call runs: the model, and as needed its loss, its gradients and the update."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from benday.errors import InputError
from benday.ir.graph import Graph, Scope, Tensor
from benday.ir.types import UINT64, Array, DType, Type
from benday.ops.compose import cast, zeros_like
from benday.ops.random import derive_key
from benday.training.micro_batches import build_in_parts
from benday.training.parts import Part, Surroundings, build_part, mean_divisor
from benday.training.recipe import DRAWS, GRADIENT, SEED, STEPS, Recipe, Request, SlotKey
from benday.training.update import clipping_factor, sum_over, update_weights


@dataclass(frozen=True)
class Numbers:
    """The input that holds each group's coefficients for the optimizer."""

    dtype: DType


#: Where an input of the graph comes from: the batch (by name), the state, or the optimizer.
Feed = str | SlotKey | Numbers


@dataclass
class Program:
    """A graph whose outputs are the results, then any checks, then the next value of each slot in `updated`."""

    graph: Graph
    feeds: list[Feed]
    results: list[str]
    updated: list[SlotKey]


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
    return _StepBuilder(recipe, request, types, known).build(simplify)


class _StepBuilder:
    def __init__(self, recipe: Recipe, request: Request, types: Mapping[str, Type], known: Mapping[str, Array]) -> None:
        self.recipe, self.request, self.types, self.known = recipe, request, types, known
        self.graph = Graph()
        self.parameters = {*recipe.document.parameter_names, *recipe.trainable}
        self.fed: dict[Feed, Tensor] = {}
        self.results: dict[str, Tensor] = {}
        self.checks: list[Tensor] = []
        self.following: dict[SlotKey, Tensor] = {}

    def feed(self, source: Feed, type: Type, name: str) -> Tensor:
        if source not in self.fed:
            self.fed[source] = self.graph.add_input(type, name)
        return self.fed[source]

    def state(self, key: SlotKey) -> Tensor:
        return self.feed(key, self.recipe.state[key], key[1] if key[0] == "weight" else ":".join(key))

    def coefficients(self, dtype: DType) -> Tensor:
        assert self.recipe.optimizer is not None
        shape = (len(self.recipe.groups), len(self.recipe.optimizer.COEFFICIENTS))
        return self.feed(Numbers(dtype), Type(shape, dtype), "hyperparameters")

    def outer(self, name: str) -> Tensor:
        """A tensor that no node produces."""
        if name in self.types and name not in self.known:
            return self.feed(name, self.types[name], name)
        if name in self.recipe.weights and name not in self.known:
            weight = self.state(("weight", name))
            weight.is_parameter = name in self.parameters
            return weight
        constant = self.graph.constant(self.known[name] if name in self.known else self.recipe.document.arrays[name])
        constant.names.append(name)
        return constant

    def key(self) -> Tensor:
        return derive_key(self.state(SEED), cast(self.state(DRAWS), UINT64))

    def build(self, simplify: Callable[[Graph], None]) -> Program:
        recipe, request, graph = self.recipe, self.request, self.graph
        whole, build = Surroundings(graph, self.outer, self.key, simplify), partial(build_part, recipe, request)
        part = build_in_parts(build, whole, recipe, self.types) if recipe.micro_batches > 1 else build(whole)
        self.results |= part.outputs
        if request.with_loss:
            self._finish_batch(part)
        if DRAWS in self.fed and request.purpose in ("run", "step"):
            self._count(DRAWS)
        names = [name for name in dict.fromkeys(("loss", *request.outputs)) if name in self.results]
        graph.add_outputs([*(self.results[name] for name in names), *self.checks, *self.following.values()])
        for tensor in graph.outputs[: len(names)]:
            tensor.is_requested = True
        for watch in [op for each in graph.with_regions() for op in each.ops if op.type == "Watch"]:
            watch.graph.substitute(watch.output, watch.inputs[0])
            watch.graph.remove(watch)
        graph.prune()
        return Program(graph, list(self.fed), names, list(self.following))

    def _count(self, counter: SlotKey) -> None:
        with self.graph.scoped(Scope(f"count of {counter[1]}", "update", "update")):
            self.following[counter] = self.state(counter) + 1

    def _finish_batch(self, part: Part) -> None:
        """The loss and the gradients as they are for the whole batch, then the update."""
        with self.graph.scoped(name="loss", context="micro_batch" if part.divisor is None else "update"):
            divisor = mean_divisor(part.sums["count"]) if self.recipe.is_mean else part.sums["count"].like(1)
            loss = part.sums["total"] / divisor
            is_checked = self.request.purpose != "evaluate"
            self.results["loss"] = loss.apply("CheckFinite", subject="The loss") if is_checked else loss
            factor = None if part.divisor is None or not self.recipe.is_mean else part.divisor / divisor
        for name in (each.removeprefix(GRADIENT) for each in self.request.outputs if each.startswith(GRADIENT)):
            gradient = part.gradients.get(name) or zeros_like(part.sources[name])
            with self.graph.scoped(Scope(GRADIENT + name, "backward")):
                self.results[GRADIENT + name] = gradient * cast(factor, gradient.dtype) if factor else gradient
        if self.request.purpose == "step":
            self._update(part, factor)

    def _update(self, part: Part, factor: Tensor | None) -> None:
        recipe = self.recipe
        gradients = {name: part.gradients[name] for name in recipe.trainable if name in part.gradients}
        with self.graph.scoped(Scope("all gradients", "update", "update")):
            if gradients and recipe.clip_norm is not None:
                norm = sum_over(gradients, lambda each: each * each).apply("Sqrt")
                norm = (norm * cast(factor, norm.dtype) if factor else norm).apply(
                    "CheckFinite", subject="The gradients' norm"
                )
                clipping = clipping_factor(norm, recipe.clip_norm)
                factor = clipping * cast(factor, norm.dtype) if factor else clipping
            elif gradients and recipe.micro_batches > 1:
                self.checks.append(
                    sum_over(gradients, lambda each: each * 0).apply("CheckFinite", subject="A gradient")
                )
        self.following |= update_weights(recipe, gradients, factor, self.state, self.coefficients)
        for name, following in part.statistics.items():
            if ("weight", name) in self.following:
                raise InputError(f"{name!r} is a running statistic, so it cannot train. Use batch_norm='frozen'.")
            self.following["weight", name] = following
        self._count(STEPS)
