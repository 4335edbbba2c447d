"""What is fixed about a trainer or a runner, and what varies from one compile to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from benday.ir.network import BatchNorm, Network
from benday.ir.types import FLOAT32, INT64, UINT64, DType, Type, widened
from benday.training.buckets import Layout
from benday.training.losses import Loss, scored_tensor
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
CARRIED = "carried"


@dataclass(frozen=True)
class Group:
    """Weights that share a row of the optimizer's coefficients, and the form of their update."""

    weights: tuple[str, ...]
    switches: Mapping[str, bool]
    slots: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    network: Network
    #: The tensors of the weight store, with their types in the file. Those that a step cannot change are frozen.
    weights: Mapping[str, Type]
    orders: Mapping[str, Sequence[int]]  # of the axes in memory, for the weights that are not in row-major order
    stored_as: Mapping[str, DType]  # for the float32 weights that come in 16 bits. One that is frozen stays so
    trained: tuple[str, ...] = ()
    statistics: tuple[str, ...] = ()
    loss: Loss | str | None = None
    optimizer: type[Optimizer] | None = None
    groups: tuple[Group, ...] = ()
    slots: tuple[SlotKey, ...] = ()  # the optimizer's tensors, with any that the present groups no longer use
    batch_norm: BatchNorm = "file"
    micro_batches: int = 1
    clip_norm: float | None = None
    narrow: DType | None = None  # the 16-bit type in which activations are stored
    scaling: Literal["fixed", "dynamic"] | None = None
    memory_limit: int | None = None
    rank: int = 0
    ranks: int = 1
    is_sharded: bool = False  # each rank keeps the optimizer's state for a piece of the weights
    carried: Mapping[str, Type] = field(default_factory=dict)  # the inputs that stay in the state between calls

    @cached_property
    def _changing(self) -> dict[str, Type]:
        """A weight that trains is held in at least float32."""
        held = {name: Type(self.weights[name].shape, widened(self.weights[name].dtype)) for name in self.trained}
        return held | {name: self.weights[name] for name in self.statistics if name not in held}

    @cached_property
    def state(self) -> dict[SlotKey, Type]:
        """All that a call can change."""
        weights = {("weight", name): type for name, type in self._changing.items()}
        carried = {(CARRIED, name): type for name, type in self.carried.items()}
        return COUNTERS | weights | carried | {key: self._slot_type(key[1]) for key in self.slots}

    def frozen_type(self, name: str) -> Type:
        return Type(self.weights[name].shape, self.stored_as.get(name, self.weights[name].dtype))

    def _slot_type(self, name: str) -> Type:
        whole = self._changing[name]
        return Type((len(self.pieces[name]),), whole.dtype) if self.is_sharded else whole

    @cached_property
    def shard_layouts(self) -> list[Layout]:
        return Layout.of({name: self._changing[name] for name in self.trained if self.is_sharded}, self.ranks)

    @cached_property
    def pieces(self) -> dict[str, range]:
        """Under sharding, the elements of each weight that this rank updates."""
        layouts = ((layout, layout.shard(self.rank, self.ranks)) for layout in self.shard_layouts)
        return {name: layout.piece(name, shard) for layout, shard in layouts for name in layout.spans}

    def order_of(self, name: str) -> Sequence[int]:
        return self.orders.get(name, range(len(self.weights[name].shape)))

    @property
    def is_mean(self) -> bool:
        """A loss tensor is taken to be a mean over rows."""
        return not isinstance(self.loss, Loss) or self.loss.reduction == "mean"

    @property
    def trainable(self) -> list[str]:
        """In the order of the groups."""
        return [name for group in self.groups for name in group.weights]


@dataclass(frozen=True)
class Request:
    """One kind of call. With the types of the inputs, it is the key under which a compile is cached."""

    purpose: Literal["run", "evaluate", "gradients", "step"]
    outputs: tuple[str, ...]  # names of tensors, or of their gradients
    with_loss: bool = False

    @property
    def has_gradients(self) -> bool:
        return self.purpose in ("step", "gradients")

    def wanted(self, loss: Loss | str | None) -> list[str]:
        """The tensors of the model that it needs."""
        scored = [scored_tensor(loss)] if self.with_loss and loss else []
        return [*(name.removeprefix(GRADIENT) for name in self.outputs), *scored]
