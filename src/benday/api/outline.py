"""How a model will train, as far as that is known with no weight read. It is enough for a plan."""

from collections.abc import Callable
from dataclasses import replace

from benday.api.call import Call
from benday.api.selection import checked_patterns
from benday.base.errors import InputError, suggest
from benday.distributed.replicas import Replicas
from benday.formats.onnx.document import Document
from benday.ir.types import FLOAT16
from benday.models.builder import Builder, Symbol
from benday.models.lora import base_names
from benday.models.model import Model, document_of
from benday.models.roles import select, selector
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.recipes import recipe_for
from benday.runtime.input_validation import InputValidator
from benday.runtime.training.settings import TrainerSettings
from benday.training.groups import Grouping
from benday.training.losses import Loss, scored_tensor
from benday.training.optimizers import AdamW, Optimizer
from benday.training.recipe import Request

AnyLoss = Loss | str | Callable[[Builder], Symbol]


class Outline:
    def __init__(
        self,
        model: Model,
        loss: AnyLoss,
        optimizer: Optimizer | None,
        settings: TrainerSettings,
        replicas: Replicas | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(f"optimizer is {optimizer!r}. Give an instance, such as benday.AdamW(lr=1e-3).")
        self.optimizer = optimizer or AdamW()
        self.document, self.loss = document, _ = _with_loss(model, loss)
        chosen = (
            document.parameter_names
            if settings.trainable is None
            else select(document, settings.trainable, "trainable")
        )
        excluded = set(select(document, settings.frozen, "frozen"))
        self.trainable = [name for name in chosen if name not in excluded]
        self.parameter_names = list(dict.fromkeys((*document.parameter_names, *self.trainable)))
        self.weight_names = dict.fromkeys((*self.parameter_names, *document.statistics_names))
        if not base_names(document):
            self.weight_names |= {name: None for name, role in document.roles.items() if role.is_buffer}

        behind_loss = document.sources_of([scored_tensor(self.loss)])
        self.seeks_scale = settings.loss_scale is None and _computes_in_float16(document, behind_loss)
        if self.seeks_scale:
            settings = replace(settings, loss_scale="dynamic")  # its small gradients would vanish
        self.first_scale = settings.scaling()[1]
        trained = tuple(name for name in self.trainable if name in behind_loss)
        self.grouping = Grouping(self.optimizer, trained, selector(document, "groups", self.weight_names))
        recipe = recipe_for(
            document,
            self.weight_names,
            trained=trained,
            statistics=tuple(document.statistics_names),
            loss=self.loss,
            optimizer=type(self.optimizer),
            groups=self.grouping.groups,
            slots=self.grouping.slots,
            **settings.for_recipe(replicas),
        )
        backend = settings.machine.backend(replicas, recipe.narrow)
        validator = InputValidator(document, self.loss)
        request = Request("step", validator.output_names(settings.outputs, "outputs", gradients=True), True)
        self.step = Call(validator, Compiler(recipe, checked_patterns(settings.patterns), backend), request)


def _with_loss(model: Model, loss: object) -> tuple[Document, Loss | str]:
    """A loss function extends a copy of the model, and becomes the name of a tensor in that."""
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


def _computes_in_float16(document: Document, tensors: set[str]) -> bool:
    casts = (node for node in document.nodes if node.op_type == "Cast" and node.outputs[0] in tensors)
    types = (document.type_of(name) for name in document.arrays if name in tensors)
    return any(each.dtype == FLOAT16 for each in types) or any(node.type_attribute("to") == FLOAT16 for node in casts)
