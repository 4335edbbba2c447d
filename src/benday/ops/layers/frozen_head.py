"""The loss and the features' gradient of an output head that does not train, a slice of the classes at a time.

The gradient is the mean of the classes' weights under the softmax, less those of the label. That mean is attention
with the weights as keys and values, so an online softmax can sum it slice by slice. Many rows then share each read of
the matrix, while only one slice of their logits exists.

The label's class is kept out of the softmax and handled exactly. Otherwise a confident row's small gradient would be
the difference of two rounded terms.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benday.base.sizes import ceil_divide, even_block
from benday.ir.encodings import Encoding
from benday.ir.graph import Tensor
from benday.ir.target import Target
from benday.ir.types import INT32, DType
from benday.ops.compose import cast, concat, einsum, iota, reduce, reshape, take, total, transpose, unsqueeze, where
from benday.ops.control_flow.loops import scan
from benday.ops.layers.quantized import multiply_by_gguf_blocks

ROW, FEATURE, CLASS = range(3)
#: Slices have a multiple of so many classes, so that products keep whole tiles and whole blocks of depth.
CLASS_MULTIPLE = 256
#: The rows that do not fill a chunk go into up to so many short ones, each a quarter as long.
SHORT_CHUNKS = 3


def soft_capped(logits: Tensor, cap: float) -> Tensor:
    """Return the logits kept within a soft cap, or as they are if that is zero."""
    return (logits / cap).apply("Tanh") * cap if cap else logits


def slope_of_cap(capped: Tensor, cap: float) -> Tensor:
    """Return the soft cap's derivative, given its results. It is zero for a logit that -inf hides."""
    return (1 - (capped / cap) * (capped / cap)).apply("Max", 0)


class CountedRows(NamedTuple):
    """The rows whose labels are not ignored, moved to the front of a list of slots."""

    rows: Tensor  # the row in each slot, and then zeros
    slots: Tensor  # the slot of each row, or zero for one that is ignored
    total: Tensor  # how many rows count, which is known only when the step runs


@dataclass(frozen=True)
class FrozenHead:
    """The weights, as [features, classes] or as GGUF's blocks with a row for each class, and the bias."""

    weights: Tensor
    bias: Tensor
    encoding: Encoding | None
    low_precision: DType | None
    cap: float  # the soft cap of its logits, or zero

    def slice(self, classes: range) -> "FrozenHead":
        weights = take(self.weights, {0 if self.encoding else 1: classes})
        return replace(self, weights=weights, bias=take(self.bias, {0: classes}))

    def logits(self, x: Tensor) -> Tensor:
        if self.encoding:
            return multiply_by_gguf_blocks(x, self.weights, self.encoding, transposed=True) + self.bias
        return x.apply("MatMul", self.weights) + self.bias

    def weighted_sum(self, shares: Tensor) -> Tensor:
        """Return, for each row of `shares`, the sum of the classes' weights in those shares."""
        if self.encoding:
            return multiply_by_gguf_blocks(shares, self.weights, self.encoding, transposed=False)
        return einsum(((ROW, CLASS), (FEATURE, CLASS), (ROW, FEATURE)), shares, self.weights)

    def weights_of(self, labels: Tensor) -> Tensor:
        if self.encoding:
            return self.weights.apply("Gather", labels, axis=0).apply("DecodeGguf", encoding=self.encoding)
        return transpose(self.weights, (1, 0)).apply("Gather", labels, axis=0)


class _Chunks:
    """Some rows in chunks of one length, with the state of their online softmax over the classes but their labels."""

    def __init__(self, features: Tensor, labels: Tensor, rows: Tensor, needed: Tensor, dtype: DType | None) -> None:
        """`rows` is [chunks, length], of which only the first `needed` chunks are computed."""
        self._features, self._labels = (x.apply("Gather", rows, axis=0) for x in (features, cast(labels, INT32)))
        self._features.stored_as, self._needed = dtype, needed
        #: For each row: the highest logit so far and, relative to it, the sums of powers and of powers times weights.
        self._state: list[Tensor] = []

    def add_classes(self, head: FrozenHead, first_class: int) -> None:
        """Update the online softmax with a slice of the head, whose classes begin at `first_class`."""

        def step(_: list[Tensor], chunk: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            (x, labels, *state), own = chunk, replace(head, weights=fixed[0], bias=fixed[1])
            is_label = iota(x.graph, own.bias.shape, dtype=INT32).apply("Equal", unsqueeze(labels, 1))
            logits = where(is_label, -math.inf, soft_capped(own.logits(x), head.cap))
            before = state[0] if state else x.like(np.finfo(x.dtype).min)  # finite, in case a bias hides a whole slice
            highest = reduce("ReduceMax", logits, [1]).apply("Max", before)
            powers = (logits - highest).apply("Exp")
            shares = powers * slope_of_cap(logits, head.cap) if head.cap else powers
            logits.stored_as = powers.stored_as = shares.stored_as = head.low_precision
            sums = [total(powers, [1]), own.weighted_sum(shares)]
            if state:
                sums = [old * (before - highest).apply("Exp") + new for old, new in zip(state[1:], sums, strict=True)]
            return [], [highest, *sums]

        scanned, fixed = [self._features, self._labels - first_class, *self._state], [head.weights, head.bias]
        _, self._state = scan(self._labels.shape[0], [], scanned, fixed, step, needed=self._needed)

    def state(self) -> list[Tensor]:
        """Return the three parts of the online softmax's state, with the chunks' rows end to end."""
        return [reshape(x, (self._labels.size, x.shape[2])) for x in self._state]


def _chunks_for(rows: Tensor, length: int) -> Tensor:
    """Return how many chunks of that length hold so many rows, or zero if those are negative."""
    return (rows.apply("Max", 0) + (length - 1)) / length


def _other_classes(
    head: FrozenHead, features: Tensor, labels: Tensor, counted: CountedRows, target: Target
) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp over the classes but its label, and their mean weights under that softmax.

    Shapes are static, but the number of rows that count is not. Those rows fill long chunks and then a few short
    ones, and the step runs only as many of each as it needs.
    """
    (rows, width), classes = features.shape, head.bias.size
    long = even_block(rows, target.frozen_head_chunk_rows)
    short, long_count = ceil_divide(long, SHORT_CHUNKS + 1), ceil_divide(rows, long)
    long_needed = _chunks_for(counted.total - SHORT_CHUNKS * short, long)
    in_long_chunks = long_needed * long
    short_needed = _chunks_for(counted.total - in_long_chunks, short)

    def chunks_from(first: Tensor | int, shape: tuple[int, int], needed: Tensor) -> _Chunks:
        slots = (iota(features.graph, shape) + first).apply("Min", rows - 1)
        return _Chunks(features, labels, counted.rows.apply("Gather", slots, axis=0), needed, head.low_precision)

    both = (
        chunks_from(0, (long_count, long), long_needed),
        chunks_from(in_long_chunks, (SHORT_CHUNKS, short), short_needed),
    )
    most_classes = max(min(target.head_slice_logits // long, target.head_slice_weights // width), CLASS_MULTIPLE)
    length = even_block(classes, most_classes, CLASS_MULTIPLE)
    for start in range(0, classes, length):
        for chunks in both:
            chunks.add_classes(head.slice(range(start, min(start + length, classes))), start)

    # The short chunks' results follow those of all long chunks, whether or not these have run.
    is_in_long_chunk = counted.slots.apply("Less", in_long_chunks)
    found_at = where(is_in_long_chunk, counted.slots, counted.slots - in_long_chunks + long_count * long)
    highest, powers_sum, weights_sum = (
        concat(parts, 0).apply("Gather", found_at, axis=0) for parts in zip(*map(_Chunks.state, both), strict=True)
    )
    # The highest logit's own power is 1, so the sum is less only if a bias hides all other classes.
    return highest + powers_sum.apply("Log"), weights_sum / powers_sum.apply("Max", 1)


def losses_and_gradient(
    head: FrozenHead, features: Tensor, labels: Tensor, counted: CountedRows, target: Target
) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy, as a column, and its gradient by the row's features.

    The results of rows that do not count are undefined.
    """
    log_others, mean_weights = _other_classes(head, features, labels, counted, target)
    own_weights = head.weights_of(labels)
    own_logits = total(features * own_weights, [1]) + unsqueeze(head.bias.apply("Gather", labels, axis=0), 1)
    if head.cap:
        own_logits = soft_capped(own_logits, head.cap)
        own_weights = own_weights * slope_of_cap(own_logits, head.cap)
    log_odds = log_others - own_logits  # against the label
    softplus = log_odds.apply("Max", 0) + (-log_odds.apply("Abs")).apply("Exp").apply("Log1p")
    # An infinite logit must not pass for a perfect prediction.
    return softplus + (own_logits - own_logits), log_odds.apply("Sigmoid") * (mean_weights - own_weights)
