"""What is fixed about a trainer or a runner, and what varies from one compile to the next."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from benday.base.sizes import ceil_divide, round_up
from benday.ir.network import BatchNorm, Network
from benday.ir.types import FLOAT32, INT64, UINT64, Array, DType, Type, widened
from benday.training.losses.objectives import Objective, as_objective
from benday.training.optimizers.standard import Optimizer
from benday.training.parallel.buckets import Layout

#: What a tensor of the state holds ("weight", "counter", or an optimizer's name for it), and whose it is.
StateKey = tuple[str, str]

STEPS: StateKey = ("counter", "steps")
SKIPPED: StateKey = ("counter", "skipped_steps")
SEED: StateKey = ("counter", "seed")
DRAWS: StateKey = ("counter", "draws")  # how many sets of random numbers have been used
SCALE: StateKey = ("counter", "loss_scale")
STREAK: StateKey = ("counter", "streak")  # steps since the dynamic scale last changed
OVERFLOWS: StateKey = ("counter", "overflows")  # skipped steps in a row
COUNTERS = dict.fromkeys((STEPS, SKIPPED, DRAWS, STREAK, OVERFLOWS), Type((), INT64))
COUNTERS |= {SEED: Type((), UINT64), SCALE: Type((), FLOAT32)}

GRADIENT = "grad:"
KV_CACHE = "kv_cache"
METRIC = "metric:"  # before the name of one of an objective's metrics, among the sums of a batch
LABEL_LOSSES, IS_CORRECT = "\0loss of each label", "\0whether each label is predicted"

#: Weights travel in about so many buckets, within the bounds of a size that is worth a message and a size that
#: would take long to fill.
BUCKETS, SMALLEST_BUCKET, LARGEST_BUCKET = 16, 256 << 10, 16 << 20


@dataclass(frozen=True)
class Group:
    """Weights that share a row of the optimizer's coefficients, and the form of their update."""

    weights: tuple[str, ...]
    switches: Mapping[str, bool]
    state_tensors: tuple[str, ...]


@dataclass(frozen=True)
class StepSpec:
    """All that is fixed about a trainer's or a runner's calls: the network, weights, loss, optimizer and ranks."""

    network: Network
    #: The tensors of the weight store, with their types in the file. Those that a step cannot change are frozen.
    weights: Mapping[str, Type]
    orders: Mapping[str, Sequence[int]]  # of the axes in memory, for the weights that are not in row-major order
    stored_as: Mapping[str, DType]  # for the float32 weights that come in 16 bits. One that is frozen stays so
    outputs: tuple[str, ...]  # of the model
    tensor_names: tuple[str, ...]  # all that the model has
    adapter_names: tuple[str, ...]  # the weights that are zero in a model with its adapters switched off
    auxiliary_losses: tuple[tuple[str, float], ...] = ()  # scalar tensors that training adds to the loss, with weights
    mapped: tuple[str, ...] = ()  # the weights that kernels can read in a mapped file, so that frozen ones can stream
    trained: tuple[str, ...] = ()
    statistics: tuple[str, ...] = ()
    loss: Objective | str | None = None
    optimizer: type[Optimizer] | None = None
    groups: tuple[Group, ...] = ()
    state_tensors: tuple[StateKey, ...] = ()  # the optimizer's tensors, with any that the present groups no longer use
    batch_norm: BatchNorm = "file"
    micro_batches: int = 1
    clip_norm: float | None = None
    low_precision: DType | None = None  # the 16-bit type in which activations are stored
    scaling: Literal["fixed", "dynamic"] | None = None
    memory_limit: int | None = None
    rank: int = 0
    ranks: int = 1
    shards_optimizer: bool = False  # each rank keeps the optimizer's state for a shard of the weights
    shards_weights: bool = False  # and only that shard of the weights
    use_order: tuple[str, ...] = ()  # of the weights in the forward pass, if there are several ranks
    offloads: bool = False  # the optimizer's tensors are in a file
    kv_cache: Mapping[str, Type] = field(default_factory=dict)  # the inputs that stay in the state between calls

    @cached_property
    def _changing(self) -> dict[str, Type]:
        """The type of each weight that a step can change. A weight that trains is held in at least float32."""
        held = {name: Type(self.weights[name].shape, widened(self.weights[name].dtype)) for name in self.trained}
        return held | {name: self.weights[name] for name in self.statistics if name not in held}

    @cached_property
    def state(self) -> dict[StateKey, Type]:
        """The type of each tensor that a call can change, as this rank keeps it."""
        keys = (*(("weight", name) for name in self._changing), *self.state_tensors)
        own = {key: self._own_type(key, self._changing[key[1]]) for key in keys}
        return COUNTERS | own | {(KV_CACHE, name): type for name, type in self.kv_cache.items()}

    def whole_type(self, name: str) -> Type:
        """Return the unsharded type of a weight as it is held, which is also that of its optimizer state."""
        shape, dtype = self.weights[name]
        return self._changing.get(name) or Type(shape, self.stored_as.get(name, dtype))

    def frozen_type(self, name: str) -> Type:
        return self._own_type(("weight", name), self.whole_type(name))

    def is_sharded(self, key: StateKey) -> bool:
        """Return whether each rank keeps only a flat shard of the tensor."""
        return key[0] != "counter" and key[1] in self.pieces and (self.shards_weights or key[0] != "weight")

    def _own_type(self, key: StateKey, whole: Type) -> Type:
        return Type((len(self.pieces[key[1]]),), whole.dtype) if self.is_sharded(key) else whole

    def own_shard(self, key: StateKey, whole: Array) -> Array:
        """Return what this rank keeps of the tensor `whole`. A shard is a copy, which lets the whole go."""
        if not self.is_sharded(key):
            return whole
        span = self.pieces[key[1]]
        return whole.transpose(self.order_of(key[1])).reshape(-1)[span.start : span.stop].copy()

    def _in_buckets(self, names: Collection[str]) -> list[Layout]:
        types = {name: self.whole_type(name) for name in self.use_order if name in names}
        bucket_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in types.values()) // BUCKETS
        return Layout.of(types, self.ranks, min(max(bucket_bytes, SMALLEST_BUCKET), LARGEST_BUCKET))

    @cached_property
    def buckets(self) -> list[Layout]:
        """The buckets of the trainable weights, and of their gradients. A single process has none."""
        return self._in_buckets(set(self.trained))

    @cached_property
    def sharded_buckets(self) -> list[Layout]:
        """The buckets of which each rank has an equal shard. Running statistics are small, and stay whole."""
        frozen = self.weights.keys() - self._changing.keys() if self.shards_weights else ()
        return [*self.buckets, *self._in_buckets(frozen)] if self.shards_optimizer else []

    @cached_property
    def _bucket_of(self) -> dict[str, Layout]:
        return {name: layout for layout in self.sharded_buckets for name in layout.spans}

    def piece_of(self, name: str, rank: int) -> range:
        """Return the elements of a sharded weight, in its own flat numbering, that `rank` owns."""
        layout = self._bucket_of[name]
        return layout.piece(name, layout.shard(rank, self.ranks))

    @cached_property
    def pieces(self) -> dict[str, range]:
        """The elements of each sharded weight that this rank owns."""
        return {name: self.piece_of(name, self.rank) for name in self._bucket_of}

    def involves_all(self, entry_point: EntryPoint) -> bool:
        """Whether there are other ranks, which must make the same call."""
        return self.ranks > 1 and (entry_point.with_loss or self.shards_weights)

    def alone(self) -> StepSpec:
        """Return the spec of the same step for one process that has everything in memory."""
        one_rank = replace(self, rank=0, ranks=1, shards_optimizer=False, shards_weights=False, use_order=())
        return replace(one_rank, offloads=False, mapped=())

    def order_of(self, name: str) -> Sequence[int]:
        return self.orders.get(name, range(len(self.weights[name].shape)))

    def micro_batch_rows(self, rows: int) -> int:
        """Return the rows of each micro-batch but the first, which has those that are left over."""
        together = self.loss.rows_together if isinstance(self.loss, Objective) else 1
        return round_up(ceil_divide(rows, self.micro_batches), together)

    @property
    def is_mean(self) -> bool:
        """Whether the loss is a mean rather than a sum. A loss tensor is taken to be a mean over rows."""
        return not isinstance(self.loss, Objective) or self.loss.reduction == "mean"

    @property
    def trainable(self) -> list[str]:
        """The names of the trainable weights, in the order of the groups."""
        return [name for group in self.groups for name in group.weights]


@dataclass(frozen=True)
class EntryPoint:
    """One kind of call. With the types of the inputs, it is the key under which a compile is cached."""

    purpose: Literal["run", "evaluate", "gradients", "step"]
    outputs: tuple[str, ...]  # names of tensors, or of their gradients
    with_loss: bool = False
    #: Whether a cross-entropy also yields `LABEL_LOSSES` and `IS_CORRECT`, which are far smaller than its logits.
    scores_labels: bool = False
    #: If it is not zero, a text model packs the rows of each micro-batch into so many tokens.
    packed_length: int = 0
    #: Whether rows that begin alike have those tokens only once among the packed ones.
    shares_prefixes: bool = False
    #: If it is not zero, a cross-entropy counts no more labels than this in a micro-batch.
    most_scored: int = 0
    loss: Objective | None = None  # in the place of the trainer's
    #: Whether it is the first pass of gradient caching, whose one result is the features that the loss compares.
    yields_features: bool = False

    @property
    def has_gradients(self) -> bool:
        return self.purpose in ("step", "gradients")

    def wanted(self, loss: Objective | str | None) -> list[str]:
        """Return the tensors of the model that it is known to need. `loss` is the trainer's."""
        loss = self.loss or loss
        scored = (as_objective(loss).tensors_read() or []) if (self.with_loss or self.yields_features) and loss else []
        return [*(name.removeprefix(GRADIENT) for name in self.outputs), *scored]
