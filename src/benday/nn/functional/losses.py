"""The losses of `torch.nn.functional`. They compute in at least float32."""

from typing import NamedTuple

from benday.ir.types import is_float, require, widened
from benday.nn.operations import losses
from benday.nn.operations.sizes import Shape, may_be_same
from benday.nn.tensor import Operand, Tensor, apply, as_tensor, where
from benday.nn.value import checking


class ClassLabels(NamedTuple):
    """Class numbers that are safe to index with."""

    checked: Tensor  # in range, with zero for those that are ignored
    counts: Tensor  # whether each is not ignored


class LabelScores(NamedTuple):
    """For each label. All are zero where it is ignored."""

    losses: Tensor
    weights: Tensor  # in a mean
    is_correct: Tensor


def widen(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype))


def move_to_end(x: Tensor, dim: int) -> Tensor:
    axis = x.axis(dim)
    return x.permute(*range(axis), *range(axis + 1, x.ndim), axis)


def class_labels(labels: Tensor, classes: int, ignore_index: int | None, subject: str) -> ClassLabels:
    """`subject` is what the message about a label out of range calls them."""
    checked = apply(losses.CheckLabels(classes, ignore_index, subject), labels)
    return ClassLabels(checked, checked >= 0 if ignore_index is None else labels.long() != ignore_index)


def _label_weights(labels: ClassLabels, class_weights: Tensor | None) -> Tensor:
    if class_weights is None:
        return labels.counts
    return where(labels.counts, class_weights.index_select(0, labels.checked), 0)


def score_labels(
    logits: Tensor, labels: ClassLabels, weight: Operand | None, label_smoothing: float, most_scored: int = 0
) -> LabelScores:
    """Return the cross-entropy of logits whose classes are along the last axis.

    If `most_scored` is not zero, no more labels than that count, and only so many rows of logits are computed.
    """
    dtype = widened(logits.dtype)
    class_weights = None if weight is None else as_tensor(weight, dtype)
    operands = [logits, *labels] if class_weights is None else [logits, *labels, class_weights]
    return LabelScores(
        apply(losses.CrossEntropy(label_smoothing, most_scored), *operands),
        _label_weights(labels, class_weights).to(dtype),
        apply(losses.IsPredicted(label_smoothing, most_scored), *operands),
    )


def sigmoid_cross_entropy(logits: Tensor, targets: Tensor, subject: str) -> Tensor:
    """Return the loss of each logit, in a form that cannot overflow."""
    x = widen(logits)
    return x.maximum(0) - x * apply(losses.CheckFractions(subject), targets.to(x)) + (-x.abs()).exp().log1p()


def _require_shape(shape: Shape, wanted: Shape, what: str = "its target") -> None:
    fits = len(shape) == len(wanted) and all(map(may_be_same, shape, wanted))
    require(fits, f"{what} must have the shape {list(wanted)}")


def reduced(terms: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """Apply the reduction. With no label to count, a mean is zero, where PyTorch's is NaN."""
    with checking("the loss", terms):
        require(reduction in ("mean", "sum", "none"), f"reduction is {reduction!r}, not 'mean', 'sum' or 'none'")
    if reduction != "mean":
        return terms if reduction == "none" else terms.sum()
    if weights is None:
        return terms.mean()
    count = weights.sum()
    return terms.sum() / count.masked_fill(count == 0, 1)


def _scores_and_weight(function: str, input: Tensor, weight: Operand | None) -> tuple[Tensor, Tensor | None]:
    """Return the input with its classes last, and the class weights."""
    scores = move_to_end(input, 1 if input.ndim > 1 else 0)
    with checking(function, input):
        require(is_float(input.dtype), "it needs floats")
        weights = None if weight is None else as_tensor(weight, widened(input.dtype))
        if weights is not None:
            _require_shape(weights.shape, scores.shape[-1:], "its weight")
    return scores, weights


def _labels_for(function: str, input: Tensor, scores: Tensor, target: Tensor, ignore_index: int) -> ClassLabels:
    with checking(function, input, target):
        _require_shape(target.shape, scores.shape[:-1], "with the classes along axis 1, its target")
        classes = int(scores.shape[-1])
    return class_labels(target, classes, ignore_index, f"The target of {function}")


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` has the classes along axis 1. `target` has class numbers, or probabilities in the shape of `input`.

    Against class numbers, the logits of a large linear layer are computed in chunks and never exist whole.
    """
    logits, weights = _scores_and_weight("cross_entropy", input, weight)
    with checking("cross_entropy", input, target):
        require(0 <= label_smoothing <= 1, "label_smoothing must be from 0 to 1")
        if is_float(target.dtype):
            _require_shape(target.shape, input.shape, "a target of probabilities")
    if not is_float(target.dtype):
        labels = _labels_for("cross_entropy", input, logits, target, ignore_index)
        scores = score_labels(logits, labels, weights, float(label_smoothing))
        return reduced(scores.losses, reduction, scores.weights)
    shares = move_to_end(target, 1 if input.ndim > 1 else 0)
    if label_smoothing:
        shares = shares * (1 - label_smoothing) + label_smoothing / logits.shape[-1]
    terms = widen(logits).log_softmax(-1) * (shares if weights is None else shares * weights)
    return reduced(-terms.sum(-1), reduction)


def nll_loss(
    input: Tensor, target: Tensor, weight: Operand | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    scores, weights = _scores_and_weight("nll_loss", input, weight)
    labels = _labels_for("nll_loss", input, scores, target, ignore_index)
    terms = apply(losses.NegativeLogLikelihood(log=True), scores, labels.checked)
    label_weights = _label_weights(labels, weights).to(terms)
    return reduced(where(labels.counts, terms * label_weights, 0), reduction, label_weights)


def _target_like(function: str, input: Tensor, target: Tensor) -> Tensor:
    """Broadcasting would hide a mistake, so the shapes must agree."""
    with checking(function, input, target):
        _require_shape(target.shape, input.shape)
    return target.to(widen(input))


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced((widen(input) - _target_like("mse_loss", input, target)) ** 2, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced((widen(input) - _target_like("l1_loss", input, target)).abs(), reduction)


def huber_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    distance = (widen(input) - _target_like("huber_loss", input, target)).abs()
    return reduced(where(distance < delta, distance**2 / 2, (distance - delta / 2) * delta), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    target = _target_like("binary_cross_entropy_with_logits", input, target)
    subject = "The target of binary_cross_entropy_with_logits"
    terms = sigmoid_cross_entropy(input, target, subject)
    if pos_weight is not None:
        terms = terms + (as_tensor(pos_weight) - 1) * target * sigmoid_cross_entropy(input, as_tensor(1.0), subject)
    return reduced(terms if weight is None else terms * weight, reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`input` has log-probabilities. The reduction "batchmean" gives the divergence, averaged over rows."""
    target = _target_like("kl_div", input, target)
    if log_target:
        terms = target.exp() * (target - widen(input))
    else:
        terms = where(target > 0, target * (target.masked_fill(target <= 0, 1).log() - widen(input)), 0)
    return terms.sum() / input.shape[0] if reduction == "batchmean" else reduced(terms, reduction)
