"""Cross-entropy on logits, which keeps two numbers per row for its gradient and no probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import INT32, INT64, Type, is_float, require, widened
from benday.ops.arrays.cumulative import running_total
from benday.ops.compose import cast, full, iota, reduce, reshape, squeeze, take, total, unsqueeze, where, widen
from benday.ops.layers.activations import log_sum_exp
from benday.ops.layers.divergence import TeacherHead
from benday.ops.layers.sequence_packing import move_tokens

LEAST_PROBABILITY = 1e-7  # as in PopART


def checked_labels(
    labels: Tensor, classes: int, ignore: int | None, subject: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the labels, checked and with ignored ones set to zero, and which of them count.

    `subject` is what the message about a label out of range calls them.
    """
    require(not is_float(labels.dtype), f"its labels are {labels.dtype.name}, not integers")
    ignored = "" if ignore is None else f", or {ignore} to be ignored"
    subject = subject or f"The input {labels.name!r}"
    labels = cast(labels, INT64)
    remedy = f"The model scores {classes} classes, so a label must be a class number from 0{ignored}."
    checked = labels.apply("CheckIndex", low=0, limit=classes, ignore=ignore, subject=subject, remedy=remedy)
    return checked, labels.apply("Equal", checked if ignore is None else ignore).apply(
        "Xor", 0 if ignore is None else 1
    )


def is_label(labels: Tensor, classes: int) -> Tensor:
    """Return one-hot truth values along a new last axis."""
    return iota(labels.graph, (classes,), dtype=INT32).apply("Equal", unsqueeze(cast(labels, INT32), -1))


def _targets(op: Op, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weight of each class's term in each row's loss."""
    smoothing, classes = op.attributes["smoothing"], logits.shape[-1]
    spread = smoothing / max(classes, 1)
    share = where(is_label(labels, classes), weights.like(1 - smoothing + spread), spread)
    return share if weights.uniform_value == 1 else share * weights


@register
class CrossEntropy(Definition):
    """Maps (logits, labels, class weights) to each row's loss, the two terms of its log-sum-exp, and its best class.

    Classes lie along the last axis, the labels are in range, and the attribute `smoothing` is as in PyTorch.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        logits, labels, _ = inputs
        require(is_float(logits.dtype), f"its logits are {logits.dtype.name}, not floats")
        require(
            labels.shape == logits.shape[:-1], f"labels {list(labels.shape)} do not fit logits {list(logits.shape)}"
        )
        dtype = widened(logits.dtype)
        return [Type(labels.shape, dtype), *[Type((*labels.shape, 1), dtype)] * 2, Type(labels.shape, INT32)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        logits, labels, weights = op.inputs
        g, (largest, rest) = backward.gradient, op.outputs[1:3]
        results = [g.apply("CrossEntropyGrad", logits, labels, weights, largest, rest, **op.attributes), None, None]
        if backward.wanted[2]:
            terms = _targets(op, logits, labels, weights.like(1)) * (rest - (widen(logits) - largest))
            results[2] = total(unsqueeze(g, -1) * terms, range(labels.rank), keepdims=False)
        return results

    def decompose(self, op: Op) -> Sequence[Tensor]:
        logits, labels, weights = op.inputs
        x = widen(logits)
        largest, rest = log_sum_exp(x, -1)
        targets = _targets(op, logits, labels, weights)
        # A class that is masked with -inf adds nothing unless it has a share of the target.
        terms = where(targets.apply("Equal", 0), 0, targets * (rest - (x - largest)))
        classes = iota(x.graph, x.shape[-1:], dtype=INT32)
        best = reduce("ReduceMin", where(x.apply("Equal", largest), classes, x.shape[-1]), [-1])
        return [squeeze(total(terms, [-1]), -1), largest, rest, squeeze(best, -1)]


@register
class CrossEntropyGrad(Definition):
    """Maps (gradient of each row's loss, logits, labels, class weights, the two terms) to the logits' gradient."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [inputs[1].type]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        g, logits, labels, weights, largest, rest = op.inputs
        probabilities = (widen(logits) - largest - rest).apply("Exp")
        targets = _targets(op, logits, labels, weights)
        if weights.uniform_value != 1:
            probabilities = probabilities * total(targets, [-1])
        row = unsqueeze(widen(g), -1)
        # An ignored row passes on zeros, whatever its logits hold.
        return [cast(where(row.apply("Equal", 0), 0, (probabilities - targets) * row), logits.dtype)]


@register
class NegativeLogLikelihood(Definition):
    """Maps (scores, labels) to each row's loss. The scores are log-probabilities if `log`, and else probabilities."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[1].shape, widened(inputs[0].dtype))]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        scores, labels = op.inputs
        picked = squeeze(total(where(is_label(labels, scores.shape[-1]), widen(scores), 0), [-1]), -1)
        return [-(picked if op.attributes["log"] else picked.apply("Max", LEAST_PROBABILITY).apply("Log"))]


@register
class LossGrad(Definition):
    """Multiplies the seed by the loss scale, where the backward pass begins.

    The result is at least float32, whatever the scale's type.
    """

    def decompose(self, op: Op) -> Sequence[Tensor]:
        seed, scale = op.inputs
        return [seed * cast(scale, seed.dtype)]


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore: int | None, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and its weight in a mean. Both are zero where the label is ignored."""
    classes = logits.shape[-1]
    checked, counts = checked_labels(labels, classes, ignore)
    row_weights = logits.graph.constant(1, widened(logits.dtype))
    if weights is not None:
        require(weights.shape == (classes,), f"there are {classes} classes, but {weights.size} class weights")
        weights = cast(weights, row_weights.dtype)
        row_weights = weights.apply("Gather", checked, axis=0)
    return score_rows(logits, checked, counts, weights, smoothing).losses, where(counts, row_weights, 0)


class RowScores(NamedTuple):
    """The cross-entropy loss and the predicted class of each row."""

    losses: Tensor  # zero where the label does not count
    best: Tensor  # the class with the largest logit


#: The weight of each class, or None if all weigh one. With a teacher, a label is the number of one of its tokens.
Weights = Tensor | TeacherHead | None


def score_rows(
    logits: Tensor, labels: Tensor, counts: Tensor, weights: Weights, smoothing: float, most_scored: int = 0
) -> RowScores:
    """Return the cross-entropy against checked labels, of which those count where `counts` is true.

    With a teacher for `weights`, it is the KL divergence from that, and no best class.

    Logits that were only rearranged are scored as they were before, and the labels move instead. So the product that
    made them stays next to its loss, and can be computed in chunks.

    If `most_scored` is not zero, no more labels than that count. Their rows are then picked from the logits, and
    patterns move that selection ahead of the model's last layer.
    """
    op, rows = logits.producer, labels.shape

    def score(source: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> RowScores:
        return RowScores(*map(back, score_rows(source, there(labels), there(counts), weights, smoothing, most_scored)))

    if op and op.type == "MoveTokens":
        packed, places, sources = op.inputs
        return score(packed, lambda x: move_tokens(x, sources, places), lambda x: move_tokens(x, places, sources))
    if op and op.type == "CopyTokens":
        return _score_copies(op, labels, counts, weights, smoothing, most_scored)
    if op and op.inputs and not logits.names:  # the gradient of a tensor with a name may be asked for
        source, source_rows = op.inputs[0], op.inputs[0].shape[:-1]
        has_same_classes = source.shape[-1:] == logits.shape[-1:]
        if op.type == "Reshape" and has_same_classes:
            return score(source, lambda x: reshape(x, source_rows), lambda x: reshape(x, rows))
        if op.type == "Slice" and has_same_classes and 2 * logits.size >= source.size > 0:
            *ranges, classes = op.attributes["ranges"]
            if all(kept.step == 1 for kept in (*ranges, classes)):
                settings = {"shape": source_rows, "ranges": tuple(ranges), "value": 0}
                return score(source, lambda x: x.apply("Pad", **settings), lambda x: take(x, dict(enumerate(ranges))))
        if op.type == "Transpose" and (first := source.producer) and first.type == "Transpose" and not source.names:
            order = [first.attributes["perm"][axis] for axis in op.attributes["perm"]]
            if order == sorted(order):
                return score_rows(first.inputs[0], labels, counts, weights, smoothing, most_scored)
    if 0 < most_scored < labels.size:
        flat_labels, flat_counts = reshape(labels, (labels.size,)), reshape(counts, (labels.size,))
        places = iota(logits.graph, flat_labels.shape)
        scores = _score_picked(logits, places, flat_labels, flat_counts, weights, smoothing, most_scored)
        return RowScores(*(reshape(x, rows) for x in scores))
    if isinstance(weights, TeacherHead):
        losses = logits.apply("Divergence", labels, weights.features, weights.weights, teacher_cap=weights.cap)
        return RowScores(where(counts, losses, 0), full(logits.graph, rows, 0, INT32))
    weights = weights or logits.graph.constant(1, widened(logits.dtype))
    losses, _, _, best = logits.graph.emit_all("CrossEntropy", [logits, labels, weights], {"smoothing": smoothing})
    return RowScores(where(counts, losses, 0), best)


def _at(vector: Tensor, indices: Tensor) -> Tensor:
    return vector.apply("Gather", indices, axis=0)


def _score_copies(
    op: Op, labels: Tensor, counts: Tensor, weights: Weights, smoothing: float, most_scored: int
) -> RowScores:
    """Score the output of a `CopyTokens`. A copy with the label of the first takes that one's result."""
    rows, logits = labels.shape, op.inputs[0]
    places, firsts, labels, counts = (reshape(x, (x.size,)) for x in (*op.inputs[1:], labels, counts))
    counts, places = counts.apply("And", places.apply("GreaterOrEqual", 0)), places.apply("Max", 0)
    numbers, first = iota(op.graph, labels.shape), _at(firsts, places).apply("Max", 0)
    is_alike = _at(counts, first).apply("And", _at(labels, first).apply("Equal", labels))
    scored_as = where(is_alike, first, numbers)
    is_scored = counts.apply("And", scored_as.apply("Equal", numbers))
    losses, best = _score_picked(logits, places, labels, is_scored, weights, smoothing, most_scored)
    return RowScores(reshape(where(counts, _at(losses, scored_as), 0), rows), reshape(_at(best, scored_as), rows))


def _score_picked(
    logits: Tensor,
    places: Tensor,
    labels: Tensor,
    counts: Tensor,
    weights: Weights,
    smoothing: float,
    most_scored: int,
) -> RowScores:
    """Score a vector of labels, each against the row of the logits whose flat number is in `places`."""
    graph, table = logits.graph, reshape(logits, (logits.size // logits.shape[-1], logits.shape[-1]))
    if not 0 < most_scored < labels.size:
        return score_rows(_at(table, places), labels, counts, weights, smoothing)
    # The labels that count take the slots from one on, and all others are written to the slot zero.
    ones = cast(counts, INT64)
    subject, remedy = "The running count of the labels", "More labels count than the step was compiled for."
    slots = (running_total(ones, 0) * ones).apply(
        "CheckIndex", low=0, limit=most_scored + 1, ignore=None, subject=subject, remedy=remedy
    )
    by_slot = full(graph, (most_scored + 1,), 0, INT64).apply("ScatterSet", slots, iota(graph, labels.shape), axis=0)
    chosen = take(by_slot, {0: range(1, most_scored + 1)})
    is_filled = iota(graph, chosen.shape).apply("Less", total(ones, keepdims=False))
    losses, best = score_rows(_at(table, _at(places, chosen)), _at(labels, chosen), is_filled, weights, smoothing)
    back = (slots - 1).apply("Max", 0)
    return RowScores(where(counts, _at(losses, back), 0), _at(best, back))
