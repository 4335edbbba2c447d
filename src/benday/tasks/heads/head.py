"""What a task may ask about a model's head, and the heads that it may have instead."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from benday.base.errors import ModelError
from benday.data.collation.text_inputs import takes_text
from benday.formats.pretrained import HeadKind
from benday.ir.types import Array, Shape, is_float
from benday.models.model import Model
from benday.models.pretrained.heads import SPAN_OUTPUTS
from benday.runtime.compiling.probing import types_in
from benday.tasks.config.task_config import TaskConfig

EMBEDDING = "sentence_embedding"
#: The outputs that hold features, and no logits.
FEATURES = re.compile(r"hidden|embed|pool|feature", re.IGNORECASE)


@dataclass
class ModelWithHead:
    """A model that ends as a task needs it to."""

    model: Model
    output: str  # the tensor that the loss scores
    head: list[str]  # the parameters of its last layer
    change: str | None = None  # what was done, if the head is new
    new: list[str] | None = None  # the parameters that are new, if not all of `head`
    #: What decides a head that Benday adds to an ONNX model, beside the task and the weights. It must be plain JSON.
    settings: dict[str, object] = field(default_factory=dict)


def main_output(model: Model) -> str:
    """Return the tensor that a task starts from. Outputs that have no gradient, such as labels, are passed over."""
    if classifier := model.own_classifier():
        return classifier.scores
    outputs = model.outputs
    floats = (name for name, (dtype, _) in outputs.items() if dtype is not None and is_float(dtype))
    first = next(iter(outputs))
    usual = first if outputs[first].dtype is None else next(floats, first)
    return next((name for name in outputs if name.lower() == "logits"), usual)


class Head(ABC):
    """The end of a model as it is. `sample` is a batch of the task's data, and `seed` initializes a new head."""

    def __init__(self, model: Model, sample: Mapping[str, Array], seed: int) -> None:
        self.model, self.sample, self.seed = model, sample, seed

    def make_trainable(self, labels: list[str]) -> list[str]:
        """Undo what an exporter did for inference alone, given the data's classes. Return notes for the user."""
        return []

    # What it is

    @cached_property
    def output(self) -> str:
        return main_output(self.model)

    @property
    def activation(self) -> str | None:
        """The "Softmax", "LogSoftmax" or "Sigmoid" that the output ends in, if any."""
        return None

    @property
    def logits(self) -> str:
        """The output before that activation."""
        return self.output

    @property
    def is_linear(self) -> bool:
        """Whether the logits come from a linear layer, which a new head would replace."""
        return True

    @property
    def gives_features(self) -> bool:
        return bool(FEATURES.search(self.output))

    @property
    def is_text_encoder(self) -> bool:
        """Whether the model gives the features of a text, from which an embedding can be pooled."""
        outputs = self.model.outputs
        is_by_token = self.output in outputs and len(outputs[self.output].shape or ()) == 3
        return takes_text(self.model.inputs) and (EMBEDDING in outputs or (self.gives_features and is_by_token))

    def shape_of(self, name: str) -> Shape:
        """Return a tensor's shape for the sample."""
        return types_in(self.model, self.sample, [name])[name].shape

    def has_row_scores(self, width: int, name: str | None = None) -> bool:
        """Return whether the logits, or the tensor `name`, have so many numbers for each row."""
        rows = len(self.sample["labels"])
        shapes = [(rows, width), (rows,)] if width == 1 else [(rows, width)]
        return not self.gives_features and self.shape_of(name or self.logits) in shapes

    def has_token_scores(self, width: int) -> bool:
        """Return whether the logits have so many numbers for each token."""
        return not self.gives_features and self.shape_of(self.logits) == (*self.sample["labels"].shape, width)

    # What it can become

    @abstractmethod
    def for_classes(self, task_config: TaskConfig, keeps: bool, is_multi_label: bool = False) -> ModelWithHead:
        """Return the model with a logit for each described class. It `keeps` this head, or gets a new one."""

    @abstractmethod
    def for_regression(self, task_config: TaskConfig, keeps: bool, targets: Array) -> ModelWithHead:
        """Return the model with an output for each column of `targets`. A new head starts at their mean and scale."""

    @abstractmethod
    def for_tags(self, task_config: TaskConfig, keeps: bool) -> ModelWithHead:
        """Return the model with a logit for each described class at each token."""

    def for_spans(self) -> ModelWithHead:
        """Return the model with the logits of an answer's first and last token."""
        if not self.model.outputs.keys() >= set(SPAN_OUTPUTS):
            raise ModelError(
                f"The task qa needs the outputs {' and '.join(SPAN_OUTPUTS)}. To give an encoder such a head, load "
                "its safetensors."
            )
        return ModelWithHead(self.model, SPAN_OUTPUTS[0], [])

    @abstractmethod
    def for_language(self, kind: HeadKind) -> ModelWithHead:
        """Return the model with a logit for each token of the vocabulary at each position."""

    @abstractmethod
    def for_embedding(self) -> ModelWithHead:
        """Return the model with the output `EMBEDDING`, which is one vector for each text."""
