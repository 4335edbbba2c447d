"""Cross-entropy on logits, which keeps two numbers per row for its gradient and no probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import INT32, INT64, Type, is_float, require, widened
from benday.ops.activations import log_sum_exp
from benday.ops.compose import cast, iota, reduce, squeeze, total, unsqueeze, where, widen

LEAST_PROBABILITY = 1e-7  # as in PopART


def checked_labels(labels: Tensor, classes: int, ignore: int | None) -> tuple[Tensor, Tensor]:
    """The labels, checked and with ignored ones set to zero, and which of them count."""
    require(not is_float(labels.dtype), f"its labels are {labels.dtype.name}, not integers")
    ignored = "" if ignore is None else f", or {ignore} to be ignored"
    subject = f"The input {labels.name!r}"
    labels = cast(labels, INT64)
    remedy = f"The model scores {classes} classes, so a label must be a class number from 0{ignored}."
    checked = labels.apply("CheckIndex", low=0, limit=classes, ignore=ignore, subject=subject, remedy=remedy)
    return checked, labels.apply("Equal", checked if ignore is None else ignore).apply(
        "Xor", 0 if ignore is None else 1
    )


def is_label(labels: Tensor, classes: int) -> Tensor:
    """One-hot truth values along a new last axis."""
    return iota(labels.graph, (classes,), dtype=INT32).apply("Equal", unsqueeze(cast(labels, INT32), -1))


def _targets(op: Op, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weight of each class's term in each row's loss."""
    smoothing, classes = op.attributes["smoothing"], logits.shape[-1]
    spread = smoothing / max(classes, 1)
    share = where(is_label(labels, classes), weights.like(1 - smoothing + spread), spread)
    return share if weights.uniform_value == 1 else share * weights


@register
class CrossEntropy(Definition):
    """(logits, labels, class weights) to each row's loss, the two terms of its log-sum-exp, and its best class.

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
    """(gradient of each row's loss, logits, labels, class weights, the two terms) to the logits' gradient."""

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
    """(scores, labels) to each row's loss. The scores are log-probabilities if `log`, and else probabilities."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[1].shape, widened(inputs[0].dtype))]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        scores, labels = op.inputs
        picked = squeeze(total(where(is_label(labels, scores.shape[-1]), widen(scores), 0), [-1]), -1)
        return [-(picked if op.attributes["log"] else picked.apply("Max", LEAST_PROBABILITY).apply("Log"))]


@register
class LossGrad(Definition):
    """(seed, loss scale): where the backward pass begins. It is at least float32, whatever the scale's type."""

    def decompose(self, op: Op) -> Sequence[Tensor]:
        seed, scale = op.inputs
        return [seed * cast(scale, seed.dtype)]


class RowScores(NamedTuple):
    losses: Tensor  # zero where the label is ignored
    weights: Tensor  # of each row in a mean, and zero where the label is ignored
    is_correct: Tensor  # whether the label counts, and has the largest logit


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore: int | None, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its weight in a mean. Both are zero where the label is ignored."""
    return score_rows(logits, labels, weights, ignore, smoothing)[:2]


def score_rows(
    logits: Tensor, labels: Tensor, weights: Tensor | None, ignore: int | None, smoothing: float
) -> RowScores:
    checked, counts = checked_labels(labels, logits.shape[-1], ignore)
    dtype = widened(logits.dtype)
    if weights is None:
        weights = row_weights = logits.graph.constant(1, dtype)
    else:
        classes = logits.shape[-1]
        require(weights.shape == (classes,), f"there are {classes} classes, but {weights.size} class weights")
        weights = cast(weights, dtype)
        row_weights = weights.apply("Gather", checked, axis=0)
    losses, _, _, best = logits.graph.emit_all("CrossEntropy", [logits, checked, weights], {"smoothing": smoothing})
    is_correct = cast(best, INT64).apply("Equal", checked).apply("And", counts)
    return RowScores(where(counts, losses, 0), where(counts, row_weights, 0), is_correct)
