"""Builds the one graph that a call runs: the model, and as needed its loss, its gradients and the update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benday.errors import InputError, MismatchError, ModelError
from benday.ir.graph import Graph, Scope, Tensor
from benday.ir.types import UINT64, Array, DType, RuleError, Type, is_float
from benday.onnx_io.importer import Importer, Mode
from benday.onnx_io.protos import needed_nodes
from benday.ops.compose import cast, pick, reshape, where, widen, zeros_like
from benday.ops.random import derive_key
from benday.training.autodiff import differentiate
from benday.training.losses import Loss
from benday.training.recipe import DRAWS, GRADIENT, SEED, STEPS, Recipe, Request, SlotKey


@dataclass(frozen=True)
class Numbers:
    """The input that holds each group's coefficients for the optimizer."""

    dtype: DType


#: Where an input of the graph comes from: the batch (by name), the state, or the optimizer.
Feed = str | SlotKey | Numbers


@dataclass
class Program:
    """A graph whose outputs are the results, then the next value of each slot in `updated`."""

    graph: Graph
    feeds: list[Feed] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    updated: list[SlotKey] = field(default_factory=list)


def wanted_tensors(recipe: Recipe, request: Request) -> list[str]:
    """The tensors of the model that a request needs."""
    loss = [recipe.loss_tensor] if request.with_loss and recipe.loss_tensor else []
    return [*(name.removeprefix(GRADIENT) for name in request.outputs), *loss]


def build_program(recipe: Recipe, request: Request, types: Mapping[str, Type], known: Mapping[str, Array]) -> Program:
    """`types` are those of the batch's arrays; `known` holds the ones whose values decide a shape."""
    return _StepBuilder(recipe, request, types, known).build()


class _StepBuilder:
    def __init__(self, recipe: Recipe, request: Request, types: Mapping[str, Type], known: Mapping[str, Array]) -> None:
        self.recipe, self.request, self.types, self.known = recipe, request, types, known
        self.graph = Graph()
        self.parameters = {*recipe.document.parameter_names, *recipe.trainable}
        self.fed: dict[Feed, Tensor] = {}
        self.following: dict[SlotKey, Tensor] = {}
        purposes = {"run": Mode("file"), "evaluate": Mode("evaluate")}
        self.mode = purposes.get(request.purpose, Mode("train", recipe.batch_norm))

    def feed(self, source: Feed, type: Type, name: str) -> Tensor:
        if source not in self.fed:
            self.fed[source] = self.graph.add_input(type, name)
        return self.fed[source]

    def state(self, key: SlotKey) -> Tensor:
        return self.feed(key, self.recipe.state[key], key[1] if key[0] == "weight" else ":".join(key))

    def outer(self, name: str) -> Tensor:
        """A tensor that no node produces."""
        if name in self.types and name not in self.known:
            return self.feed(name, self.types[name], name)
        if name in self.recipe.weights and name not in self.known:
            weight = self.state(("weight", name))
            weight.is_parameter = name in self.parameters
            return cast(weight, self.recipe.weights[name].dtype)
        constant = self.graph.constant(self.known[name] if name in self.known else self.recipe.document.arrays[name])
        constant.names.append(name)
        return constant

    def key(self) -> Tensor:
        return derive_key(self.state(SEED), cast(self.state(DRAWS), UINT64))

    def build(self) -> Program:
        recipe, request, graph = self.recipe, self.request, self.graph
        importer = Importer.of(recipe.document, graph, self.mode, self.outer, self.key)
        importer.state_names = frozenset((*recipe.weights, ":".join(SEED)))
        importer.run(needed_nodes(recipe.document.graph.node, wanted_tensors(recipe, request))[0])
        results = {name: importer[name] for name in request.outputs if not name.startswith(GRADIENT)}
        if request.with_loss:
            loss = self._loss(importer)
            checked = loss if request.purpose == "evaluate" else loss.apply("CheckFinite", subject="The loss")
            results = {"loss": checked} | results | {"loss": checked}
            asked = [name.removeprefix(GRADIENT) for name in request.outputs if name.startswith(GRADIENT)]
            trained = recipe.trainable if request.purpose == "step" else []
            gradients = self._gradients(loss, {name: self._source(importer, name) for name in (*asked, *trained)})
            for name in asked:
                results[GRADIENT + name] = gradients[name] or zeros_like(self._source(importer, name))
            if request.purpose == "step":
                self._update(gradients)
        if DRAWS in self.fed and request.purpose in ("run", "step"):
            with graph.scoped(name="random state", phase="update"):
                self.following[DRAWS] = self.state(DRAWS) + 1
        graph.add_outputs([*results.values(), *self.following.values()])
        graph.prune()
        return Program(graph, list(self.fed), list(results), list(self.following))

    def _loss(self, importer: Importer) -> Tensor:
        loss = self.recipe.loss
        if not isinstance(loss, Loss):
            tensor = importer[str(loss)]
            if tensor.size != 1 or not is_float(tensor.dtype):
                raise ModelError(f"The loss {loss!r} is {tensor.type}, but must be one float. Reduce it to a scalar.")
            return widen(reshape(tensor, ()))
        labels = None if loss.labels is None else importer[loss.labels]
        with self.graph.scoped(name="loss"):
            try:
                total, count = loss.build(importer[loss.tensor], labels)
            except RuleError as error:
                raise MismatchError(f"{type(loss).__name__} cannot score {loss.tensor!r}: {error}.") from error
            return total if loss.reduction == "sum" else total / where(count.apply("Equal", 0), 1, count)

    def _source(self, importer: Importer, name: str) -> Tensor:
        tensor = importer[name]
        if name in self.recipe.weights and name not in self.types:
            return self.state(("weight", name))
        if not is_float(tensor.dtype) or tensor.value is not None:
            kind = "a constant" if is_float(tensor.dtype) else tensor.dtype.name
            raise InputError(f"{name!r} is {kind}, so it has no gradient. Choose a parameter or a float tensor.")
        return tensor

    def _gradients(self, loss: Tensor, sources: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
        found = differentiate([loss], [loss.like(1)], list(sources.values())) if sources else []
        for name, gradient in zip(sources, found, strict=True):
            if gradient:
                gradient.names.append(GRADIENT + name)
        return dict(zip(sources, found, strict=True))

    def _update(self, gradients: Mapping[str, Tensor | None]) -> None:
        optimizer, groups = self.recipe.optimizer, self.recipe.groups
        assert optimizer is not None
        for number, group in enumerate(groups):
            for name in group.weights:
                if not (gradient := gradients[name]):
                    continue  # as in PyTorch, a weight that the loss does not depend on is not decayed either
                weight = self.state(("weight", name))
                # It stands just after its gradient, which then need not wait for the rest of the backward pass.
                position = gradient.producer.scope.position if gradient.producer else None
                with self.graph.scoped(Scope(f"update of {name}", "update", position=position)):
                    state: Mapping[str, Tensor] = {slot: self.state((slot, name)) for slot in group.slots}
                    signed = -gradient if group.settings.get("maximize") else gradient
                    numbers = self._numbers(number, optimizer.COEFFICIENTS, weight.dtype)
                    following, state = optimizer.update(weight, signed, state, numbers, group.settings)
                self.following |= {("weight", name): following} | {(slot, name): each for slot, each in state.items()}
        for name, following in self.mode.statistics.items():
            if ("weight", name) in self.following:
                raise InputError(f"{name!r} is a running statistic, so it cannot train. Use batch_norm='frozen'.")
            if name in self.recipe.weights:
                self.following["weight", name] = following
        with self.graph.scoped(name="step count", phase="update"):
            self.following[STEPS] = self.state(STEPS) + 1

    def _numbers(self, group: int, names: Sequence[str], dtype: DType) -> dict[str, Tensor]:
        table = self.feed(Numbers(dtype), Type((len(self.recipe.groups), len(names)), dtype), "hyperparameters")
        row = pick(table, 0, group)
        return {name: pick(row, 0, position) for position, name in enumerate(names)}
