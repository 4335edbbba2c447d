"""What is fixed about a trainer or a runner, and what varies from one compile to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from benday.ir.types import FLOAT32, INT64, UINT64, DType, Type
from benday.onnx_io.document import Document
from benday.onnx_io.importer import BatchNorm
from benday.onnx_io.protos import all_nodes
from benday.ops.convolution import weight_order
from benday.training.buckets import Layout
from benday.training.losses import Loss
from benday.training.optimizers import Optimizer

#: What a tensor of the state holds ("weight", "counter", or an optimizer's name for it), and whose it is.
SlotKey = tuple[str, str]

STEPS: SlotKey = ("counter", "steps")
SKIPPED: SlotKey = ("counter", "skipped_steps")
SEED: SlotKey = ("counter", "seed")
DRAWS: SlotKey = ("counter", "draws")  # how many sets of random numbers have been used
SCALE: SlotKey = ("counter", "loss_scale")
STREAK: SlotKey = ("counter", "streak")  # steps since the dynamic scale last changed
OVERFLOWS: SlotKey = ("counter", "overflows")  # skipped steps in a row
COUNTERS = dict.fromkeys((STEPS, SKIPPED, DRAWS, STREAK, OVERFLOWS), Type((), INT64))
COUNTERS |= {SEED: Type((), UINT64), SCALE: Type((), FLOAT32)}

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
    state: dict[SlotKey, Type]
    orders: dict[str, Sequence[int]]  # of the axes in memory, for the weights that are not in row-major order
    loss: Loss | str | None = None
    optimizer: Optimizer | None = None
    groups: list[Group] = field(default_factory=list)
    batch_norm: BatchNorm = "file"
    micro_batches: int = 1
    clip_norm: float | None = None
    narrow: DType | None = None  # the 16-bit type in which activations are stored
    scaling: Literal["fixed", "dynamic"] | None = None
    memory_limit: int | None = None
    rank: int = 0
    ranks: int = 1
    shard_layouts: list[Layout] = field(default_factory=list)  # empty unless the optimizer is sharded
    pieces: dict[str, range] = field(default_factory=dict)  # then, the elements of each weight that this rank updates

    def order_of(self, name: str) -> Sequence[int]:
        return self.orders.get(name, range(len(self.weights[name].shape)))

    def shard(self, names: Sequence[str]) -> None:
        self.shard_layouts = Layout.of({name: self.state["weight", name] for name in names}, self.ranks)
        for layout in self.shard_layouts:
            self.pieces |= {name: layout.piece(name, layout.shard(self.rank, self.ranks)) for name in layout.spans}

    def slot_type(self, name: str) -> Type:
        """That of each tensor which the optimizer keeps for a weight."""
        whole = self.state["weight", name]
        return Type((len(self.pieces[name]),), whole.dtype) if self.shard_layouts else whole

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


def recipe_for(document: Document, weights: Iterable[str]) -> Recipe:
    """The recipe keeps the model's skeleton and constants, so dropping the `Model` frees its weights."""
    types = {name: document.type_of(name) for name in weights}
    weightless = document.copy()
    weightless.arrays = {name: array for name, array in document.arrays.items() if name not in types}
    nodes = all_nodes(document.graph.node)
    filters = {name for node in nodes if node.op_type in ("Conv", "ConvTranspose") for name in node.input[1:2]}
    ranks = {name: len(types[name].shape) for name in filters if name in types}
    orders: dict[str, Sequence[int]] = {name: weight_order(rank) for name, rank in ranks.items() if rank > 2}
    return Recipe(weightless, types, COUNTERS | {("weight", name): type for name, type in types.items()}, orders)
