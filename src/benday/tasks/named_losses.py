"""Losses by the names that the command line gives them."""

from typing import Any

from benday.base.errors import InputError, suggest
from benday.base.options import option
from benday.ir.network import Dimension
from benday.models.model import Model
from benday.training.losses.built_in import L1, MSE, NLL, BinaryCrossEntropy, ClassLoss, CrossEntropy, Loss

LOSSES: dict[str, Any] = {
    "cross-entropy": CrossEntropy,
    "binary-cross-entropy": BinaryCrossEntropy,
    "nll": NLL,
    "mse": MSE,
    "l1": L1,
}


def loss_kind(given: str) -> str:
    """Return the loss's key in `LOSSES`, however it is spelled. An unknown name is returned as it is."""
    spellings = {name.replace("-", ""): name for name in LOSSES}
    return spellings.get(given.lower().replace("-", "").replace("_", ""), given)


def loss_named(given: str, model: Model, label_shape: tuple[int, ...] | None = None) -> Loss | str:
    if given in model.tensor_names and given not in LOSSES:
        return given
    kind, _, tensor = given.partition(":")
    loss = LOSSES.get(loss_kind(kind))
    if loss is None:
        raise InputError(
            f"{option('loss')} is {given!r}, which is no loss and no tensor. {suggest(kind, [*LOSSES, *model.outputs])}"
        )
    if not tensor and len(model.outputs) != 1 and "logits" not in model.outputs:
        raise InputError(
            f"The model has the outputs {list(model.outputs)}. Choose one, as in {option('loss', kind + ':NAME')}."
        )
    tensor = tensor or ("logits" if "logits" in model.outputs else next(iter(model.outputs)))
    shape = model.outputs[tensor].shape if tensor in model.outputs else None
    first = issubclass(loss, ClassLoss) and shape and label_shape and _classes_come_first(shape, label_shape)
    chosen: Loss = loss(tensor, axis=1) if first else loss(tensor)
    return chosen


def _classes_come_first(scores: tuple[Dimension, ...], labels: tuple[int, ...]) -> bool:
    """Return whether the logits are [batch, class, ...], as in segmentation.

    Classes are taken to be last wherever that fits too.
    """

    def fits(axis: int) -> bool:
        rest = (*scores[1:axis], *scores[axis + 1 :])
        agree = all(not isinstance(a, int) or a == b for a, b in zip(rest, labels[1:], strict=False))
        return isinstance(scores[axis], int) and len(labels) == len(scores) - 1 and agree

    return len(scores) > 2 and fits(1) and not fits(len(scores) - 1)
