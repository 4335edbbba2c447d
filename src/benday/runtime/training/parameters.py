"""Which of a model's tensors the loss reads, and which of its weights train."""

from collections.abc import Callable
from typing import NamedTuple

from benday.base.errors import InputError, suggest
from benday.formats.onnx.document import Document
from benday.models.builder import Builder, Symbol
from benday.models.lora import base_names
from benday.models.model import Model, document_of
from benday.models.roles import select
from benday.runtime.training.settings import TrainerSettings
from benday.training.losses import Loss, scored_tensor

AnyLoss = Loss | str | Callable[[Builder], Symbol]


class ParameterNames(NamedTuple):
    """A trainer's weights, from the narrowest set to the widest."""

    trained: tuple[str, ...]  # those of `chosen` that the loss depends on
    chosen: list[str]  # by the arguments `trainable` and `frozen`
    parameters: list[str]  # frozen or not
    #: With running statistics and other buffers: all that can be read and set, and that a checkpoint holds.
    #: The base of LoRA is not among them.
    weights: dict[str, None]


def attach_loss(model: Model, loss: object) -> tuple[Document, Loss | str]:
    """Check the loss against the model, and return both.

    A loss function extends a copy of the model, and becomes the name of a tensor in that.
    """
    document = document_of(model)
    if callable(loss) and not isinstance(loss, type):
        builder = Builder(model)
        loss = loss(builder)
        if not isinstance(loss, Symbol | str):
            raise InputError(f"The loss function returned {loss!r}. It must return a tensor of its builder.")
        document = document_of(builder.build(loss))
    loss = loss.name if isinstance(loss, Symbol) else loss
    if not isinstance(loss, Loss | str):
        raise InputError(
            f"loss is {loss!r}. Give a loss such as CrossEntropy('logits'), a tensor's name or a function."
        )
    name, names = scored_tensor(loss), document.tensor_names
    if name not in names:
        raise InputError(
            f"The loss reads {name!r}, which the model lacks. {suggest(name, [*document.outputs, *names])}"
        )
    return document, loss


def select_parameters(document: Document, loss: Loss | str, settings: TrainerSettings) -> ParameterNames:
    """Apply the arguments `trainable` and `frozen` to a model."""
    chosen = document.parameter_names
    if settings.trainable is not None:
        chosen = select(document, settings.trainable, "trainable")
    frozen = set(select(document, settings.frozen, "frozen"))
    chosen = [name for name in chosen if name not in frozen]
    behind_loss = document.sources_of([scored_tensor(loss)])
    parameters = list(dict.fromkeys((*document.parameter_names, *chosen)))
    weights = dict.fromkeys((*parameters, *document.statistics_names))
    if not base_names(document):
        weights |= {name: None for name, role in document.roles.items() if role.is_buffer}
    return ParameterNames(tuple(name for name in chosen if name in behind_loss), chosen, parameters, weights)
