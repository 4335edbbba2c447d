"""The forward and backward pass over one part of a batch: the whole of it, or one micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from benday.base.errors import InputError, MismatchError, ModelError
from benday.ir.graph import Graph, Tensor
from benday.ir.network import Lookup, Mode
from benday.ir.types import FLOAT32, SUPPORTED, RuleError, is_float, require
from benday.ops.compose import cast, reshape, where, widen
from benday.ops.compose import total as sum_of
from benday.training.autodiff import differentiate
from benday.training.losses import CrossEntropy, Loss, scored_tensor
from benday.training.precision import mark_activations
from benday.training.recipe import GRADIENT, IS_CORRECT, LABEL_LOSSES, SEED, Recipe, Request

# Names for `Surroundings.outer` that no model has.
LOSS_SCALE = "\0loss scale"
#: A part cannot know how many labels the whole batch counts. It divides by this, the most that there can be, which
#: keeps 16-bit gradients in range; the update corrects for the difference.
TERMS = "\0terms"


@dataclass
class Part:
    """What a part of the batch yields. Its sums can be added to those of other parts."""

    outputs: dict[str, Tensor]
    statistics: dict[str, Tensor]  # the next value of each running statistic
    sums: dict[str, Tensor] = field(default_factory=dict)  # "total" and "count", whose ratio is the mean loss
    gradients: dict[str, Tensor] = field(default_factory=dict)  # those that are zero are left out
    sources: dict[str, Tensor] = field(default_factory=dict)  # the tensors whose gradients were wanted
    terms: float = 0  # how many the loss has, whether or not they count
    is_whole_batch: bool = True


@dataclass
class Surroundings:
    """What a part is built from."""

    graph: Graph
    outer: Callable[[str], Tensor]  # an input, a weight as the store holds it, or a constant
    key: Callable[[], Tensor]
    simplify: Callable[[Graph], None]
    rows: int
    is_whole_batch: bool  # of all micro-batches and ranks


def mean_divisor(count: Tensor) -> Tensor:
    """With nothing to count, the loss and its gradients are zero."""
    return where(count.apply("Equal", 0), 1, count)


def build_part(recipe: Recipe, request: Request, around: Surroundings) -> Part:
    graph, stored = around.graph, {}

    def outer(name: str) -> Tensor:
        tensor = stored[name] = around.outer(name)
        return cast(tensor, recipe.weights[name].dtype) if name in recipe.weights else tensor

    changing = frozenset((*recipe.weights, ":".join(SEED)))
    mode = Mode("train", recipe.batch_norm, changing)
    if not request.has_gradients:
        mode = Mode("file" if request.purpose == "run" else "evaluate", changing=changing)
    named = recipe.network.forward(graph, request.wanted(recipe.loss), mode, outer, around.key)
    outputs = {name: named(name) for name in request.outputs if not name.startswith(GRADIENT)}
    for name, tensor in outputs.items():
        if tensor.dtype not in SUPPORTED:
            raise ModelError(f"The output {name!r} has the element type {tensor.dtype.name}, which is not supported.")
        tensor.is_requested = True
    part = Part(outputs, {name: each for name, each in mode.statistics.items() if name in recipe.weights})
    if request.with_loss:
        part.is_whole_batch = around.is_whole_batch
        if request.scores_labels:
            _score_labels(recipe, named, part)
        else:
            part.sums, part.terms = _loss(recipe, named, around)
        asked = [name.removeprefix(GRADIENT) for name in request.outputs if name.startswith(GRADIENT)]
        for name in (*asked, *(recipe.trainable if request.purpose == "step" else ())):
            tensor = named(name)
            part.sources[name] = _watched(name, stored[name] if name in recipe.weights else tensor, part)

    _simplify(around, [part.outputs, part.statistics, part.sums, part.sources])
    if recipe.narrow:
        mark_activations(graph, recipe.narrow)
    if part.sources:
        total, count = part.sums["total"], part.sums["count"]
        with graph.scoped(name="loss", phase="backward"):
            divisor = count if around.is_whole_batch else cast(around.outer(TERMS), total.dtype)
            seed = 1 / mean_divisor(divisor) if recipe.is_mean else total.like(1)
            if isinstance(recipe.loss, Loss) and recipe.loss.gradient_scale() != 1:
                seed = seed * recipe.loss.gradient_scale()
            if recipe.scaling:  # the scale takes the type of what the loss reads
                scored = named(scored_tensor(recipe.loss or "")).dtype
                dtype = recipe.narrow if recipe.narrow and scored == FLOAT32 else scored
                seed = seed.apply("LossGrad", cast(around.outer(LOSS_SCALE), dtype))
        found = differentiate([total], [seed], list(part.sources.values()))
        part.gradients = {name: each for name, each in zip(part.sources, found, strict=True) if each}
    return part


def _simplify(around: Surroundings, tables: Iterable[dict[str, Tensor]]) -> None:
    """Run the patterns, with the tables' tensors as outputs for the while, so that they are kept and followed."""
    graph, places = around.graph, [(table, name) for table in tables for name in table]
    graph.add_outputs(table[name] for table, name in places)
    around.simplify(graph)
    for (table, name), tensor in zip(places, graph.take_outputs(), strict=True):
        table[name] = tensor


def _watched(name: str, tensor: Tensor, part: Part) -> Tensor:
    """Put a Watch behind a tensor whose gradient is wanted, so that no pattern can route around it."""
    if not is_float(tensor.dtype) or tensor.value is not None:
        kind = "a constant" if is_float(tensor.dtype) else tensor.dtype.name
        raise InputError(f"{name!r} is {kind}, so it has no gradient. Choose a parameter or a float tensor.")
    tensor.needs_gradient = True
    if not tensor.producer or name in part.sources:
        return part.sources.get(name, tensor)
    readers = list(tensor.uses)
    with tensor.graph.scoped(tensor.producer.scope):
        watched = tensor.apply("Watch")
    for reader, position in readers:
        reader.set_input(position, watched)
    part.sums.update({key: watched for key, each in part.sums.items() if each is tensor})
    return watched


def _score_labels(recipe: Recipe, named: Lookup, part: Part) -> None:
    """Give the part the sums of a cross-entropy, and its results for each label as outputs."""
    loss = recipe.loss
    assert isinstance(loss, CrossEntropy) and loss.labels
    logits = named(loss.tensor)
    with logits.graph.scoped(name="loss"), _naming_loss(loss):
        require(is_float(logits.dtype), f"{loss.tensor!r} is {logits.dtype.name}, not a float")
        losses, weights, is_correct = loss.scores(logits, named(loss.labels))
        part.sums = {"total": sum_of(losses, keepdims=False), "count": sum_of(weights, keepdims=False)}
    part.outputs |= {LABEL_LOSSES: losses, IS_CORRECT: is_correct}
    part.terms = losses.size


@contextmanager
def _naming_loss(loss: Loss) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        raise MismatchError(f"{type(loss).__name__} cannot score {loss.tensor!r}: {error}.") from error


def _loss(recipe: Recipe, named: Lookup, around: Surroundings) -> tuple[dict[str, Tensor], int]:
    """The part's sums, and its number of terms."""
    loss = recipe.loss
    with around.graph.scoped(name="loss"):
        if not isinstance(loss, Loss):
            tensor = named(str(loss))
            if tensor.size != 1 or not is_float(tensor.dtype):
                raise ModelError(f"The loss {loss!r} is {tensor.type}, but must be one float. Reduce it to a scalar.")
            mean, rows = widen(reshape(tensor, ())), 1 if around.is_whole_batch else around.rows
            # A rank with no rows has a mean of NaN, but must still take part in every gradient's sum.
            weighted = mean * rows if rows else where(mean.graph.constant(False), mean, 0)
            return {"total": weighted, "count": mean.like(rows)}, rows
        with _naming_loss(loss):
            total, count, terms = loss.build(named(loss.tensor), named(loss.labels) if loss.labels else None)
    return {"total": total, "count": count}, terms
