"""The built-in losses. Each gives a sum and what a mean divides it by, so that parts of a batch can be joined."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from benday.base.errors import InputError
from benday.ir.graph import Tensor
from benday.ir.types import FLOAT64, INT64, Array, DType, Shape, is_float, normalize_axis, require
from benday.ops.compose import cast, move_axis, reshape, take, total, where, widen
from benday.ops.losses import RowScores, checked_labels, score_rows

Reduction = Literal["mean", "sum"]


def tensor_name(tensor: object, argument: str) -> str:
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise InputError(f"{argument} is {tensor!r}. Give the name of a tensor.")
    return name


class Loss(ABC):
    #: Whether the labels are class numbers. Otherwise they are converted to the type of the predictions.
    takes_classes = False

    def __init__(self, tensor: str, labels: str | None, reduction: Reduction) -> None:
        if reduction not in ("mean", "sum"):
            raise InputError(f"reduction is {reduction!r}. Choose 'mean' or 'sum'.")
        self.tensor = tensor_name(tensor, "The loss's first argument")
        self.labels = None if labels is None else tensor_name(labels, "labels")
        self.reduction = reduction

    def label_dtype(self, given: DType) -> DType:
        return INT64 if self.takes_classes else given if is_float(given) else FLOAT64

    def gradient_scale(self) -> float:
        """It multiplies the gradients, and not the loss."""
        return 1

    @abstractmethod
    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The terms to sum, and each one's weight in a mean; None if all weigh one."""

    def build(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor, int]:
        """The scalar sum, the scalar that a mean divides it by, and how many terms there are."""
        require(is_float(predictions.dtype), f"{self.tensor!r} is {predictions.dtype.name}, not a float")
        terms, weights = self.terms(predictions, labels)
        count = terms.like(terms.size) if weights is None else total(weights, keepdims=False)
        return total(terms, keepdims=False), count, terms.size

    def _fitted(self, labels: Tensor | None, shape: Shape, predictions: Tensor) -> Tensor:
        """The labels in `shape`. Only axes of length one may differ: broadcasting would hide a mistake."""
        assert labels is not None
        if [extent for extent in labels.shape if extent != 1] != [extent for extent in shape if extent != 1]:
            raise InputError(
                f"The input {self.labels!r} has shape {list(labels.shape)}, but {type(self).__name__} needs "
                f"{list(shape)} to match {self.tensor!r}, which has shape {list(predictions.shape)}."
            )
        fitted = reshape(labels, shape)
        fitted.names = list(labels.names)  # for the message about a label out of range
        return fitted


def scored_tensor(loss: Loss | str) -> str:
    """The tensor of the model that the loss is, or reads."""
    return loss.tensor if isinstance(loss, Loss) else loss


class ClassLoss(Loss, ABC):
    takes_classes = True
    shift = False

    def __init__(self, tensor: str, labels: str, axis: int, ignore_index: int | None, reduction: Reduction) -> None:
        super().__init__(tensor, tensor_name(labels, "labels"), reduction)
        for name, value in (("axis", axis), ("ignore_index", ignore_index or 0)):
            if not isinstance(value, int | np.integer) or abs(value) >= 2**63:
                raise InputError(f"{name} is {value!r}. Give an integer.")
        self.axis, self.ignore_index = int(axis), None if ignore_index is None else int(ignore_index)

    def rows(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """The predictions with their classes last, and the labels to match."""
        scores = move_axis(predictions, normalize_axis(self.axis, predictions.rank), -1)
        return scores, self._fitted(labels, scores.shape[:-1], predictions)

    def predictions(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        """The best class and the label, wherever a label counts."""
        best = scores.argmax(self.axis)
        labels = labels.reshape(best.shape)
        if self.shift:
            best, labels = best[..., :-1], labels[..., 1:]
        counts = labels != self.ignore_index
        return best[counts], labels[counts]


class CrossEntropy(ClassLoss):
    """Softmax cross-entropy of logits against class numbers, as in PyTorch.

    `shift` scores each position against the next label along the labels' last axis. With every label ignored, the
    loss and its gradients are zero.
    """

    def __init__(
        self,
        logits: str,
        labels: str = "labels",
        *,
        axis: int = -1,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        weight: ArrayLike | None = None,
        shift: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(logits, labels, axis, ignore_index, reduction)
        if not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing is {label_smoothing}. Give a number from 0 to 1.")
        self.label_smoothing, self.shift = float(label_smoothing), shift
        self.weight = None if weight is None else np.array(weight, FLOAT64)
        if self.weight is not None and (self.weight.ndim != 1 or not np.all(np.isfinite(self.weight))):
            raise InputError(f"weight is {weight!r}. Give one finite number per class.")

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.scores(predictions, labels)[:2]

    def scores(self, predictions: Tensor, labels: Tensor | None) -> RowScores:
        """Return the loss of each label, its weight, and whether the model predicts it."""
        logits, labels = self.rows(predictions, labels)
        if self.shift:
            require(labels.rank, "shift needs labels with an axis of positions")
            time, length, names = labels.rank - 1, labels.shape[-1], labels.names
            labels = take(labels, {time: range(1, length)})
            if self.ignore_index is None:
                logits = take(logits, {time: range(length - 1)})
            elif length:  # ignoring the last position, where slicing it off would copy the logits' gradient
                shape, ranges = logits.shape[:-1], tuple(map(range, labels.shape))
                labels = labels.apply("Pad", shape=shape, ranges=ranges, value=self.ignore_index)
            labels.names = [f"{name}[..., 1:]" for name in names]
        weights = None if self.weight is None else logits.graph.constant(self.weight)
        return score_rows(logits, labels, weights, self.ignore_index, self.label_smoothing)


class NLL(ClassLoss):
    """The negative log-likelihood of log-probabilities, as in PyTorch, or of probabilities if not `log`."""

    def __init__(
        self,
        tensor: str,
        labels: str = "labels",
        *,
        axis: int = -1,
        ignore_index: int = -100,
        log: bool = True,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(tensor, labels, axis, ignore_index, reduction)
        self.log = bool(log)

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        scores, labels = self.rows(predictions, labels)
        checked, counts = checked_labels(labels, scores.shape[-1], self.ignore_index)
        rows = scores.apply("NegativeLogLikelihood", checked, log=self.log)
        return where(counts, rows, 0), cast(counts, rows.dtype)


class Distance(Loss, ABC):
    def target(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        return cast(self._fitted(labels, predictions.shape, predictions), widen(predictions).dtype)

    def difference(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        return widen(predictions) if self.labels is None else widen(predictions) - self.target(predictions, labels)


class BinaryCrossEntropy(Distance):
    """Sigmoid cross-entropy of each logit against a label from 0 to 1."""

    def __init__(self, logits: str, labels: str = "labels", *, reduction: Reduction = "mean") -> None:
        super().__init__(logits, tensor_name(labels, "labels"), reduction)

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        x = widen(predictions)
        target = self.target(predictions, labels).apply("CheckFraction", subject=f"The input {self.labels!r}")
        return x.apply("Max", 0) - x * target + (-x.apply("Abs")).apply("Exp").apply("Log1p"), None


class MSE(Distance):
    """The squared difference between predictions and labels."""

    def __init__(self, tensor: str, labels: str | None = "labels", *, reduction: Reduction = "mean") -> None:
        super().__init__(tensor, labels, reduction)

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        return self.difference(predictions, labels).apply("Pow", 2), None


class L1(Distance):
    """`scale` times the absolute difference between predictions and labels, or zero if `labels` is None."""

    def __init__(
        self, tensor: str, labels: str | None = "labels", *, scale: float = 1.0, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(tensor, labels, reduction)
        if not math.isfinite(scale):
            raise InputError(f"scale is {scale}. Give a finite number.")
        self.scale = float(scale)

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        return self.difference(predictions, labels).apply("Abs") * self.scale, None


class StandardizedMSE(MSE):
    """Its gradients are as if the labels had a variance of one.

    In the labels' own unit, they could vanish beside Adam's epsilon, or overflow its second moment.
    """

    def __init__(self, tensor: str, variance: float) -> None:
        super().__init__(tensor)
        self.variance = variance

    def gradient_scale(self) -> float:
        return self.variance**-1


class StandardizedL1(L1):
    """The same for the absolute difference."""

    def __init__(self, tensor: str, variance: float) -> None:
        super().__init__(tensor)
        self.variance = variance

    def gradient_scale(self) -> float:
        return 1 / math.sqrt(self.variance)
