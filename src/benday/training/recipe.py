"""What is fixed about a trainer or a runner, and what varies from one compile to the next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from benday.ir.types import Type
from benday.onnx_io.document import Document
from benday.onnx_io.importer import BatchNorm
from benday.training.losses import Loss
from benday.training.optimizers import Optimizer

#: What a tensor of the state holds ("weight", "counter", or an optimizer's name for it), and whose it is.
SlotKey = tuple[str, str]

STEPS: SlotKey = ("counter", "steps")
DRAWS: SlotKey = ("counter", "draws")  # how many sets of random numbers have been used
SEED: SlotKey = ("counter", "seed")

GRADIENT = "grad:"


@dataclass
class Group:
    """Weights that the same patterns of an optimizer's `groups` match."""

    patterns: tuple[str, ...]
    weights: list[str]
    settings: Mapping[str, Any]
    slots: tuple[str, ...]


@dataclass
class Recipe:
    document: Document  # without the arrays of `weights`
    weights: dict[str, Type]  # the initializers that live in the state, with their types in the file
    state: dict[SlotKey, Type] = field(default_factory=dict)
    loss: Loss | str | None = None
    optimizer: Optimizer | None = None
    groups: list[Group] = field(default_factory=list)
    batch_norm: BatchNorm = "file"
    micro_batches: int = 1
    clip_norm: float | None = None

    @property
    def is_mean(self) -> bool:
        """A loss tensor is taken to be a mean over rows."""
        return not isinstance(self.loss, Loss) or self.loss.reduction == "mean"

    @property
    def trainable(self) -> list[str]:
        return [name for group in self.groups for name in group.weights]

    @property
    def loss_tensor(self) -> str | None:
        """The tensor of the model that the loss is, or reads."""
        return self.loss.tensor if isinstance(self.loss, Loss) else self.loss


@dataclass(frozen=True)
class Request:
    """One kind of call. With the types of the inputs, it is the key under which a compile is cached."""

    purpose: Literal["run", "evaluate", "gradients", "step"]
    outputs: tuple[str, ...]  # names of tensors, or of their gradients
    with_loss: bool = False
