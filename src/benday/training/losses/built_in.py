"""The built-in losses. Each scores one tensor of the model against one array of the batch."""

import math
from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy

import numpy as np
from numpy.typing import ArrayLike

from benday.base.errors import InputError, MismatchError
from benday.ir.types import FLOAT64, INT64, Array, DType, RuleError, is_float, normalize_axis, require
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import (
    ClassLabels,
    LabelScores,
    class_labels,
    move_to_end,
    score_labels,
    sigmoid_cross_entropy,
    widen,
)
from benday.nn.operations.losses import NegativeLogLikelihood
from benday.nn.operations.sizes import Shape
from benday.nn.tensor import apply
from benday.training.losses.objectives import LossSums, ModelInLoss, Objective, Reduction, Tensors


def tensor_name(tensor: object, argument: str) -> str:
    name = getattr(tensor, "name", tensor)
    if not isinstance(name, str):
        raise InputError(f"{argument} is {tensor!r}. Give the name of a tensor.")
    return name


class Loss(Objective):
    """The base class of losses that score one tensor against labels. A subclass has only to give its `terms`."""

    #: Whether the labels are class numbers. Otherwise they are converted to the type of the predictions.
    takes_classes = False

    def __init__(self, tensor: str, labels: str | None, reduction: Reduction) -> None:
        if reduction not in ("mean", "sum"):
            raise InputError(f"reduction is {reduction!r}. Choose 'mean' or 'sum'.")
        self.tensor = tensor_name(tensor, "The loss's first argument")
        self.labels = None if labels is None else tensor_name(labels, "labels")
        self.reduction = reduction

    def label_dtype(self, given: DType) -> DType:
        if self.takes_classes:
            return INT64
        return given if is_float(given) else FLOAT64

    def tensors_read(self) -> list[str]:
        return [self.tensor]

    def arrays_read(self) -> list[str]:
        return [self.labels] if self.labels else []

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the terms to sum, and each one's weight in a mean, or None if all weigh one."""
        raise NotImplementedError(f"{type(self).__name__} defines neither `terms` nor `__call__`.")

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        with self.scoring(model, batch) as (predictions, labels):
            terms, weights = self.terms(predictions, labels)
        size = int(terms.numel())
        return LossSums(terms.sum(), size if weights is None else weights.sum(), terms=size)

    @contextmanager
    def scoring(self, model: ModelInLoss, batch: Tensors) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Run the model, and yield its predictions and the labels. A rule that the block breaks names this loss."""
        is_self_labelled = self.labels not in batch and self.labels in model.tensor_names
        found = model(batch, outputs=[self.tensor, str(self.labels)] if is_self_labelled else [self.tensor])
        predictions = found[self.tensor]
        try:
            require(is_float(predictions.dtype), f"{self.tensor!r} is {predictions.dtype.name}, not a float")
            yield predictions, None if self.labels is None else (found if is_self_labelled else batch)[self.labels]
        except RuleError as error:
            raise MismatchError(f"{type(self).__name__} cannot score {self.tensor!r}: {error}.") from error

    def _fitted(self, labels: Tensor | None, shape: Shape, predictions: Tensor) -> Tensor:
        """Return the labels in `shape`. Only axes of length one may differ: broadcasting would hide a mistake."""
        assert labels is not None
        if [extent for extent in labels.shape if extent != 1] != [extent for extent in shape if extent != 1]:
            raise InputError(
                f"The input {self.labels!r} has shape {list(labels.shape)}, but {type(self).__name__} needs "
                f"{list(shape)} to match {self.tensor!r}, which has shape {list(predictions.shape)}."
            )
        return labels.reshape(shape)


class ClassLoss(Loss, ABC):
    """The base class of losses whose labels are class numbers."""

    takes_classes = True
    shift = False

    def __init__(self, tensor: str, labels: str, axis: int, ignore_index: int | None, reduction: Reduction) -> None:
        super().__init__(tensor, tensor_name(labels, "labels"), reduction)
        for name, value in (("axis", axis), ("ignore_index", ignore_index or 0)):
            if not isinstance(value, int | np.integer) or abs(value) >= 2**63:
                raise InputError(f"{name} is {value!r}. Give an integer.")
        self.axis, self.ignore_index = int(axis), None if ignore_index is None else int(ignore_index)

    def rows(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, ClassLabels]:
        """Return the predictions with their classes last, and the labels to match."""
        scores = move_to_end(predictions, normalize_axis(self.axis, predictions.ndim))
        labels, name = self._fitted(labels, scores.shape[:-1], predictions), str(self.labels)
        require(not is_float(labels.dtype), f"its labels are {labels.dtype.name}, not integers")
        if self.shift:
            require(labels.ndim, "shift needs labels with an axis of positions")
            name = f"{name}[..., 1:]"
            if self.ignore_index is None:
                scores, labels = scores[..., :-1, :], labels[..., 1:]
            elif labels.shape[-1] != 0:  # the last position is ignored, so that the results keep the labels' shape
                labels = F.pad(labels[..., 1:].long(), (0, 1), value=self.ignore_index)
        return scores, class_labels(labels, int(scores.shape[-1]), self.ignore_index, f"The input {name!r}")

    def predictions(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        """Return the predicted class and the label at each position whose label is not ignored."""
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

    _most_scored = 0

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

    def scoring_at_most(self, labels: int) -> "CrossEntropy":
        """Return the same loss for batches in which no more than so many labels count."""
        bounded = copy(self)
        bounded._most_scored = labels
        return bounded

    def scores(self, predictions: Tensor, labels: Tensor | None) -> LabelScores:
        """Return the loss of each label, its weight, and whether the model predicts it."""
        logits, checked = self.rows(predictions, labels)
        if self.weight is not None:
            classes = logits.shape[-1]
            require(self.weight.size == classes, f"there are {classes} classes, but {self.weight.size} class weights")
        return score_labels(logits, checked, self.weight, self.label_smoothing, self._most_scored)


class NLL(ClassLoss):
    """The negative log-likelihood of log-probabilities, as in PyTorch.

    With `log=False` it takes probabilities, which count as at least 1e-7.
    """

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
        scores, (checked, counts) = self.rows(predictions, labels)
        losses = apply(NegativeLogLikelihood(self.log), scores, checked)
        return F.where(counts, losses, 0), counts.to(losses)


class Distance(Loss, ABC):
    """The base class of losses that compare each prediction with a target of the same shape."""

    def target(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        return self._fitted(labels, predictions.shape, predictions).to(widen(predictions))

    def difference(self, predictions: Tensor, labels: Tensor | None) -> Tensor:
        return widen(predictions) if self.labels is None else widen(predictions) - self.target(predictions, labels)


class BinaryCrossEntropy(Distance):
    """Sigmoid cross-entropy of each logit against a label from 0 to 1."""

    def __init__(self, logits: str, labels: str = "labels", *, reduction: Reduction = "mean") -> None:
        super().__init__(logits, tensor_name(labels, "labels"), reduction)

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        return sigmoid_cross_entropy(predictions, self.target(predictions, labels), f"The input {self.labels!r}"), None


class MSE(Distance):
    """The squared difference between predictions and labels."""

    def __init__(self, tensor: str, labels: str | None = "labels", *, reduction: Reduction = "mean") -> None:
        super().__init__(tensor, labels, reduction)

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        return self.difference(predictions, labels) ** 2, None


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
        return self.difference(predictions, labels).abs() * self.scale, None


class StandardizedMSE(MSE):
    """The squared difference, with gradients scaled as if the labels had a variance of one.

    In the labels' own unit, they could vanish beside Adam's epsilon, or overflow its second moment.
    """

    def __init__(self, tensor: str, variance: float) -> None:
        super().__init__(tensor)
        self.variance = variance

    def gradient_scale(self) -> float:
        return self.variance**-1


class StandardizedL1(L1):
    """The absolute difference, with gradients scaled as if the labels had a variance of one."""

    def __init__(self, tensor: str, variance: float) -> None:
        super().__init__(tensor)
        self.variance = variance

    def gradient_scale(self) -> float:
        return 1 / math.sqrt(self.variance)
