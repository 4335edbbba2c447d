"""The forward and backward pass over one part of a batch: the whole of it, or one micro-batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from benday import nn
from benday.base.errors import InputError, ModelError
from benday.ir.graph import Graph, Tensor
from benday.ir.network import Mode
from benday.ir.target import Target
from benday.ir.types import FLOAT32, SUPPORTED, is_float
from benday.nn import functional as F
from benday.nn.context import TraceContext, current_trace
from benday.ops.compose import cast, where
from benday.training.autodiff import differentiate
from benday.training.losses.built_in import CrossEntropy
from benday.training.losses.forward_passes import ForwardPasses
from benday.training.losses.gradient_cache import FEATURES, FeatureObjective
from benday.training.losses.objectives import FunctionObjective, LossSums, Objective, as_objective
from benday.training.precision import mark_activations
from benday.training.step_spec import GRADIENT, IS_CORRECT, LABEL_LOSSES, METRIC, SEED, EntryPoint, StepSpec

# Names for `MicroBatchContext.outer` that no model has.
LOSS_SCALE = "\0loss scale"
#: A part cannot know how many labels the whole batch counts. It divides by this, the most that there can be, which
#: keeps 16-bit gradients in range; the update corrects for the difference.
TERMS = "\0terms"


@dataclass
class MicroBatch:
    """What a part of the batch yields. Its sums can be added to those of other parts."""

    outputs: dict[str, Tensor]
    statistics: dict[str, Tensor]  # the next value of each running statistic
    sums: dict[str, Tensor] = field(default_factory=dict)  # "total" and "count", whose ratio is the loss, and metrics
    gradients: dict[str, Tensor] = field(default_factory=dict)  # those that are zero are left out
    sources: dict[str, Tensor] = field(default_factory=dict)  # the tensors whose gradients were wanted
    terms: float = 0  # how many the loss has, whether or not they count
    is_whole_batch: bool = True
    reports_count: bool = False  # among the results, as it is of use to whoever wrote the objective


@dataclass
class MicroBatchContext:
    """What a part is built from."""

    graph: Graph
    outer: Callable[[str], Tensor]  # an input, a weight as the store holds it, or a constant
    key: Callable[[], Tensor]
    simplify: Callable[[Graph], None]
    target: Target | None
    rows: int
    is_whole_batch: bool  # of all micro-batches and ranks


def mean_divisor(count: Tensor) -> Tensor:
    """Return `count`, or 1 if it is zero, so that with nothing to count the loss and its gradients are zero."""
    return where(count.apply("Equal", 0), 1, count)


def build_micro_batch(
    step_spec: StepSpec, entry_point: EntryPoint, batch_names: Collection[str], around: MicroBatchContext
) -> MicroBatch:
    graph, stored = around.graph, {}

    def outer(name: str) -> Tensor:
        tensor = stored[name] = around.outer(name)
        return cast(tensor, step_spec.weights[name].dtype) if name in step_spec.weights else tensor

    changing = frozenset((*step_spec.weights, ":".join(SEED)))
    packing = entry_point.packed_length, entry_point.shares_prefixes
    mode = Mode("train", step_spec.batch_norm, changing, *packing)
    if not entry_point.has_gradients:
        mode = Mode("file" if entry_point.purpose == "run" else "evaluate", "file", changing, *packing)
    auxiliary_losses = dict(step_spec.auxiliary_losses) if entry_point.has_gradients else {}
    wanted = [*entry_point.wanted(step_spec.loss), *auxiliary_losses]
    model = ForwardPasses(step_spec, graph, mode, outer, around.key, batch_names, wanted)
    part = MicroBatch({}, {})
    if entry_point.with_loss and step_spec.loss:
        part.is_whole_batch = around.is_whole_batch
        _run_objective(as_objective(step_spec.loss), entry_point, model, around, part)
        with graph.scoped(name="loss"):
            for name, weight in auxiliary_losses.items():
                term = cast(model.main()(name), part.sums["total"].dtype) * weight
                part.sums["total"] += term * part.sums["count"] if step_spec.is_mean else term

    if entry_point.yields_features:
        assert isinstance(step_spec.loss, FeatureObjective)
        with _tracing(model):
            part.outputs[FEATURES] = model.emit(step_spec.loss.features(model, model.batch))
    for name in (name for name in entry_point.outputs if not name.startswith(GRADIENT)):
        tensor = part.outputs[name] = model.main()(name)
        if tensor.dtype not in SUPPORTED:
            raise ModelError(f"The output {name!r} has the element type {tensor.dtype.name}, which is not supported.")
        tensor.is_requested = True
    asked = [name.removeprefix(GRADIENT) for name in entry_point.outputs if name.startswith(GRADIENT)]
    for name in (*asked, *(step_spec.trainable if entry_point.purpose == "step" else ())):
        source = (stored.get(name) or around.outer(name)) if name in step_spec.weights else model.main()(name)
        part.sources[name] = _watched(name, source, part)
    part.statistics = {name: tensor for name, tensor in mode.statistics.items() if name in step_spec.weights}

    _simplify(around, [part.outputs, part.statistics, part.sums, part.sources])
    if step_spec.low_precision:
        mark_activations(graph, step_spec.low_precision, around.target)
    if part.sources:
        total, count = part.sums["total"], part.sums["count"]
        with graph.scoped(name="loss", phase="backward"):
            divisor = count if around.is_whole_batch else cast(around.outer(TERMS), total.dtype)
            seed = 1 / mean_divisor(divisor) if step_spec.is_mean else total.like(1)
            if isinstance(step_spec.loss, Objective) and step_spec.loss.gradient_scale() != 1:
                seed = seed * step_spec.loss.gradient_scale()
            if step_spec.scaling:  # the scale takes the type of what the loss reads
                scored = FLOAT32 if model.scored_dtype is None else model.scored_dtype
                dtype = step_spec.low_precision if step_spec.low_precision and scored == FLOAT32 else scored
                seed = seed.apply("LossGrad", cast(around.outer(LOSS_SCALE), dtype))
        found = differentiate([total], [seed], list(part.sources.values()))
        part.gradients = {name: gradient for name, gradient in zip(part.sources, found, strict=True) if gradient}
    return part


def _simplify(around: MicroBatchContext, tables: Iterable[dict[str, Tensor]]) -> None:
    """Run the patterns, with the tables' tensors as outputs for the while, so that they are kept and followed."""
    graph, places = around.graph, [(table, name) for table in tables for name in table]
    graph.add_outputs(table[name] for table, name in places)
    around.simplify(graph)
    for (table, name), tensor in zip(places, graph.take_outputs(), strict=True):
        table[name] = tensor


def _watched(name: str, tensor: Tensor, part: MicroBatch) -> Tensor:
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
    part.sums.update({key: watched for key, x in part.sums.items() if x is tensor})
    return watched


@contextmanager
def _tracing(model: ForwardPasses) -> Iterator[None]:
    token = current_trace.set(TraceContext(model.training, {}))
    try:
        yield
    finally:
        current_trace.reset(token)


def _run_objective(
    loss: Objective, entry_point: EntryPoint, model: ForwardPasses, around: MicroBatchContext, part: MicroBatch
) -> None:
    """Give the part its sums and its number of terms, and any results for each label that are asked for."""
    result: LossSums | nn.Tensor
    if entry_point.most_scored:
        assert isinstance(loss, CrossEntropy)
        loss = loss.scoring_at_most(entry_point.most_scored)
    with _tracing(model):
        if entry_point.scores_labels:
            assert isinstance(loss, CrossEntropy)
            with loss.scoring(model, model.batch) as scored:
                losses, weights, is_correct = loss.scores(*scored)
            part.outputs = {LABEL_LOSSES: model.emit(losses), IS_CORRECT: model.emit(is_correct)}
            result = LossSums(losses.sum(), weights.sum(), terms=int(losses.numel()))
        else:
            result = loss(model, model.batch)
    if isinstance(result, LossSums):
        sums = {"total": result.total, "count": F.tensor(result.count, result.total.dtype)}
        sums |= {METRIC + name: total for name, total in result.metrics.items()}
        part.terms = around.rows if result.terms is None else result.terms
        part.reports_count = isinstance(loss, FunctionObjective)
    else:
        part.terms = rows = 1 if around.is_whole_batch else around.rows
        # A rank with no rows has a mean of NaN, but must still take part in every gradient's sum.
        sums = {"total": result * rows if rows else F.where(False, result, 0), "count": F.tensor(rows, result.dtype)}
    part.sums = {name: model.emit(total) for name, total in sums.items()}
