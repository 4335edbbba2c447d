"""Which of a model's tensors the loss reads, and which of its weights train."""

import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

from benday.base.errors import InputError, suggest
from benday.base.options import option
from benday.models.builder import Builder, Symbol
from benday.models.model import Model
from benday.models.selection import select
from benday.runtime.training.settings import TrainerSettings
from benday.training.losses.objectives import FunctionObjective, ModelInLoss, Objective, Tensors, as_objective

FACTOR = re.compile(r"lora_[AB](_\d+)?$")
AnyLoss = Objective | str | Callable[[ModelInLoss, Tensors], object] | Callable[[Builder], Symbol]


class ParameterNames(NamedTuple):
    """A trainer's weights, from the narrowest set to the widest."""

    trained: tuple[str, ...]  # those of `chosen` that the loss depends on
    chosen: list[str]  # by the arguments `trainable` and `frozen`
    parameters: list[str]  # frozen or not
    #: With running statistics and other buffers: all that can be read and set, and that a checkpoint holds.
    #: The base of LoRA is not among them.
    weights: dict[str, None]


def _takes(function: object, *arguments: str) -> bool:
    """Return whether it is a plain function, or the like, that can be called with so many arguments."""
    if not callable(function) or isinstance(function, type | Objective):
        return False
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*arguments)
    except TypeError:
        return False
    return True


def extends_graph(loss: object) -> bool:
    """Return whether it is a function of a `Builder`, and not one of a model and a batch."""
    return _takes(loss, "builder")


def checked_objective(model: Model, loss: object) -> Objective | str:
    """Return a loss that needs no change to the model, once the model is known to have the tensors that it reads."""
    if callable(loss) and _takes(loss, "model", "batch"):
        loss = FunctionObjective(loss)
    loss = loss.name if isinstance(loss, Symbol) else loss
    if not isinstance(loss, Objective | str):
        raise InputError(
            f"loss is {loss!r}. Give a loss such as CrossEntropy('logits'), a tensor's name or a function of the "
            "model and the batch."
        )
    names = model.tensor_names
    for name in as_objective(loss).tensors_read() or ():
        if name not in names:
            raise InputError(
                f"The loss reads {name!r}, which the model lacks. {suggest(name, [*model.outputs, *names])}"
            )
    return loss


def attach_loss(model: Model, loss: object) -> tuple[Model, Objective | str]:
    """Check the loss against the model, and return both.

    A function of a `Builder` extends a copy of the model, and becomes the name of a tensor in that.
    """
    if callable(loss) and extends_graph(loss):
        builder = Builder(model)
        loss = loss(builder)
        if not isinstance(loss, Symbol | str):
            raise InputError(f"The loss function returned {loss!r}. It must return a tensor of its builder.")
        model = builder.build(loss)
    return model, checked_objective(model, loss)


def behind_loss(model: Model, loss: Objective | str) -> set[str]:
    """Return the tensors that the loss may depend on."""
    read = as_objective(loss).tensors_read()
    return set(model.tensor_names) if read is None else model.sources_of(read)


def select_parameters(model: Model, loss: Objective | str, settings: TrainerSettings) -> ParameterNames:
    """Apply the arguments `trainable` and `frozen` to a model."""
    chosen = model.parameter_names
    if settings.trainable is not None:
        chosen = select(model, settings.trainable, "trainable")
    elif model.encodings and not model.adapter_scales:
        raise InputError(
            "The model's matrices are quantized, so only its norms would train. Give it adapters with benday.lora or "
            "--lora 8. To tune all its weights, first convert it with `benday export FILE.gguf -o FOLDER`."
        )
    frozen = set(select(model, settings.frozen, "frozen"))
    chosen = [name for name in chosen if name not in frozen]
    sources = behind_loss(model, loss)
    parameters = list(dict.fromkeys((*model.parameter_names, *chosen)))
    weights = dict.fromkeys((*parameters, *model.statistics_names))
    if not model.adapter_scales:
        weights |= {name: None for name, role in model.roles.items() if role.is_buffer}
    return ParameterNames(tuple(name for name in chosen if name in sources), chosen, parameters, weights)


def hidden_matrices(model: Model, settings: TrainerSettings) -> dict[str, int]:
    """Return the matrices of the hidden linear layers and of the adapters, each with the axis of its outputs."""
    for name in ("offload", "shard_optimizer", "shard_weights"):
        if getattr(settings, name):
            raise InputError(
                f"Muon needs each matrix whole, and {option(name)} cuts them up. Leave out one of the two."
            )
    layers = {layer.weight: int(not layer.is_transposed) for layer in model.hidden_layers() if layer.is_stored_plainly}
    factors = (name for name in model.parameter_names if FACTOR.search(name) and model.arrays[name].ndim == 2)
    return layers | dict.fromkeys(factors, 1)
