"""Rows of tokens, batched by length into a few shapes."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, cast

import numpy as np

from benday.base.sizes import ceil_divide
from benday.data.collation.balancing import balanced_batches
from benday.data.collation.batch_rows import BatchRows
from benday.data.collation.dataset import Dataset, PackingTraits, hash_bytes, hash_rows
from benday.data.collation.prefixes import SAMPLED_BATCHES, usual_shared_length
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.text_inputs import TextInputs
from benday.data.processors.text import TextSettings
from benday.ir.types import INT32, INT64, Array

TOKENS = "\0tokens"
FIRST_LENGTHS = "\0first lengths"  # for pairs: the tokens of each first text
TOKEN_LABELS = "\0token labels"  # `RaggedRows` of one more than each token's label, or zero for none
#: In a batch that is to be packed: how many tokens the packed row needs for each row of the batch.
PACKED_LENGTH = "packed_length"
#: In such a batch: how many of those tokens each row but one is expected to have in common with another.
SHARED_LENGTH = "shared_length"
#: In the place of those two: for each row, the tokens to keep free for it in a packed row that shares prefixes.
RESERVED_TOKENS = "reserved_tokens"
#: In a batch in which few tokens have labels: the share of its computed tokens that are expected to, at most.
SCORED_SHARE = "scored_share"
#: With more labels than this share, leaving out the other tokens' last layer gains nothing.
LARGEST_SCORED_SHARE = 0.75
#: So many rows stand for all in that estimate. A batch with more labels needs a compile of its own, so it allows for
#: so many standard deviations.
SAMPLED_ROWS, SCORED_DEVIATIONS = 256, 4
IGNORED = -100
#: Compiling a shape takes about as long as training a small encoder on this many tokens.
TOKENS_PER_COMPILE = 4000
MOST_CANDIDATES = 128
#: Packed rows cost a little more in attention, so they must save this share of the tokens, or a compile.
LEAST_SAVING = 0.05
#: In a base model, attention to so many keys costs a token about as much as all its other work.
KEYS_PER_TOKEN_OF_WORK = 4000


def choose_length_buckets(lengths: Array, passes: float) -> list[int]:
    """Return the lengths to pad to that cost least, in padded tokens and compiles together."""
    step = ceil_divide(int(lengths.max()), MOST_CANDIDATES)
    candidates, counts = np.unique(np.minimum(-(-lengths // step) * step, lengths.max()), return_counts=True)
    covered = np.concatenate([[0], np.cumsum(counts)])
    penalty = max(TOKENS_PER_COMPILE / passes, lengths.sum() / 100)  # nor is a shape worth less than a hundredth
    best: list[tuple[float, list[int]]] = [(0, [])]
    for end, bucket in enumerate(candidates.tolist(), 1):
        costs = (cost + penalty + bucket * (covered[end] - covered[start]) for start, (cost, _) in enumerate(best))
        best.append(
            min((cost, [*length_buckets, bucket]) for cost, (_, length_buckets) in zip(list(costs), best, strict=True))
        )
    return best[-1][1]


class Labeller(ABC):
    """Makes labels out of the tokens themselves."""

    is_causal: ClassVar[bool] = False  # no token's label depends on what follows, such as padding

    @abstractmethod
    def label(self, ids: Array, mask: Array, rows: Array) -> tuple[Array, Array]:
        """Return the ids to feed, and their labels. `rows` has a line of integers for each row, to seed it by."""


@dataclass
class TextDataset(Dataset):
    """A dataset of token ids, which it pads to length buckets or packs.

    The ids are `RaggedRows` under `TOKENS`, or a matrix under the model's own name for them.
    """

    text_inputs: TextInputs
    settings: TextSettings | None
    labeller: Labeller | None
    pads_left: bool = False

    length_buckets: list[int] = field(default_factory=list)
    packed_lengths: list[int] = field(default_factory=list)  # per row, if its batches are packed
    shared_length: int = 0  # if its packed rows share prefixes
    scored_share: float = 0  # if few of its tokens have labels
    epoch_key: tuple[int, ...] = ()  # the seed and the number of an epoch of training

    def in_epoch(self, seed: int, epoch: int) -> "TextDataset":
        return replace(self, epoch_key=(seed, epoch))

    @property
    def lengths(self) -> Array:
        return np.maximum(cast(RaggedRows, self.arrays[TOKENS]).lengths, 1)

    @property
    def token_count(self) -> int:
        return int(self.lengths.sum())

    @property
    def fixed_width(self) -> int | None:
        """The width that every row must be padded to, if there is one.

        With no mask, padding changes a row's result, so a row must always get the same padding.
        """
        is_free = (self.labeller and self.labeller.is_causal) or self.text_inputs.named("mask")
        return self.settings.max_length if self.settings and (self.text_inputs.fixed_length or not is_free) else None

    @property
    def answers_are_texts(self) -> bool:
        """Whether the answers are texts. The second text of a pair counts as an answer."""
        return FIRST_LENGTHS in self.arrays or super().answers_are_texts

    def row_hashes(self) -> Array:
        return hash_rows(self.arrays[TOKENS]) if FIRST_LENGTHS in self.arrays else super().row_hashes()

    def input_hashes(self) -> Array:
        """Return a hash of each row's input: a conversation's prompt, or a pair's first text, such as a query."""
        if TOKENS not in self.arrays:
            return super().input_hashes()
        tokens = cast(RaggedRows, self.arrays[TOKENS])
        ends: Iterable[int]
        if FIRST_LENGTHS in self.arrays and self.settings:
            ends = map(int, len(self.settings.frame.before) + self.arrays[FIRST_LENGTHS])
        elif TOKEN_LABELS in self.arrays and self.labeller and self.labeller.is_causal:
            labels = cast(RaggedRows, self.arrays[TOKEN_LABELS]).as_bytes()
            ends = ((len(row) - len(row.lstrip(b"\0"))) // INT32.itemsize for row in labels)  # at the first label
        else:
            return hash_rows(tokens)
        return hash_bytes(row[: end * INT32.itemsize] for row, end in zip(tokens.as_bytes(), ends, strict=True))

    def arrange(self, passes: float) -> None:
        if TOKENS in self.arrays and self.settings:
            self.length_buckets = (
                [self.fixed_width] if self.fixed_width else choose_length_buckets(self.lengths, passes)
            )

    @property
    def can_pack(self) -> bool:
        return bool(self.length_buckets) and not self.fixed_width and not self.pads_left

    def packed(self, size: int, passes: float, traits: PackingTraits) -> "TextDataset | None":
        if not self.can_pack:
            return None
        batches = balanced_batches(np.arange(len(self)), self.lengths, size)
        return self.packed_as(batches, self.computed_tokens(size), passes, traits)

    def packed_as(
        self, batches: BatchRows, padded_tokens: int, passes: float, traits: PackingTraits
    ) -> "TextDataset | None":
        """Return a dataset that packs those batches, or None if that is no faster than computing on `padded_tokens`."""
        lengths, sizes = self.lengths, batches.sizes
        size, longest = int(sizes.max()), int(batches.reduce(np.maximum, lengths).max())
        sums = batches.reduce(np.add, lengths)
        filled_sums = sums.copy()
        for short in np.flatnonzero(sizes < size):  # training fills it by repeating its rows
            filled_sums[short] = lengths[np.resize(batches[short], size)].sum()
        means = -(-filled_sums // size)
        packed = replace(self, length_buckets=[longest], packed_lengths=choose_length_buckets(means, passes * size))
        row_count = int(sizes.sum())
        tokens = float((sizes * packed._packed_length_at(sums / sizes)).sum())
        shared = self._usual_shared_length(batches) if traits.shares_prefixes else 0
        if (saved := shared * (row_count - len(batches))) > LEAST_SAVING * tokens:
            packed.shared_length, tokens = shared, tokens - saved
        if traits.pads_attention:
            tokens += (row_count * longest**2 - padded_tokens**2 / row_count) / KEYS_PER_TOKEN_OF_WORK
        saves_compiles = len(packed.packed_lengths) < len(self.length_buckets) and not traits.pads_attention
        return packed if tokens < (1 - LEAST_SAVING) * padded_tokens or saves_compiles else None

    def _usual_shared_length(self, batches: BatchRows) -> int:
        tokens, full = cast(RaggedRows, self.arrays[TOKENS]), np.flatnonzero(batches.sizes == batches.sizes.max())
        sampled = batches[full[:: ceil_divide(len(full), SAMPLED_BATCHES)]]
        return usual_shared_length(list(tokens[rows]) for rows in sampled)

    def with_scored_share(self, size: int) -> "TextDataset":
        if TOKENS not in self.arrays or not self.labeller or not self.length_buckets:
            return self
        rows = np.random.default_rng(0).choice(len(self), min(len(self), SAMPLED_ROWS), replace=False)
        scored = np.concatenate([(self.sample(few)["labels"] != IGNORED).sum(1) for few in BatchRows.cut(rows, size)])
        size, lengths = min(size, len(self)), self.lengths[rows]
        computed = lengths - self.shared_length * (1 - 1 / size) if self.packed_lengths else self.bucket_for(lengths)
        if computed.mean() <= 0:
            return self
        mean = scored.mean() / computed.mean()
        deviation = np.std(scored - mean * computed) / computed.mean() / np.sqrt(size)
        share = float(mean + SCORED_DEVIATIONS * deviation + 1 / (size * computed.mean()))
        return replace(self, scored_share=share) if share <= LARGEST_SCORED_SHARE else self

    def _packed_length_for(self, lengths: Array) -> int:
        return int(self._packed_length_at(np.maximum(lengths, 1).sum() / max(len(lengths), 1)))

    def _packed_length_at(self, mean_length: Array) -> Array:
        return np.asarray(np.take(self.packed_lengths, np.searchsorted(self.packed_lengths, mean_length), mode="clip"))

    def computed_tokens(self, size: int) -> int:
        """Return the tokens of one pass over padded batches, padding included."""
        batches = self.batches(size)
        buckets, sizes = self.bucket_for(batches.reduce(np.maximum, self.lengths)), batches.sizes
        return sum(int(sizes[buckets == bucket].sum()) * sum(self.shape_at(bucket)) for bucket in self.length_buckets)

    def bucket_for(self, longest: Array | int) -> Array:
        return np.asarray(np.take(self.length_buckets, np.searchsorted(self.length_buckets, longest)))

    def shape_at(self, bucket: int) -> tuple[int, ...]:
        return (bucket,)

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> BatchRows:
        """Return the row numbers of each batch. Unless the batches are shuffled, the longest come first."""
        if self.packed_lengths:
            return balanced_batches(super().batches(size, shuffle, whole).rows, self.lengths, size, shuffle)
        return self._batches_by_length(size, shuffle, whole)

    def _batches_by_length(self, size: int, shuffle: np.random.Generator | None, whole: bool) -> BatchRows:
        if len(self.length_buckets) < 2:
            return super().batches(size, shuffle, whole)
        return super().batches(size, shuffle, whole).by_bucket(self.bucket_for(self.lengths), size, shuffle)

    def describe(self, size: int) -> list[str]:
        if not self.length_buckets:
            return []
        if self.packed_lengths:
            rows, shared = min(size, len(self)), self.shared_length
            listed = " or ".join(str(shared + rows * max(length - shared, 1)) for length in self.packed_lengths)
            sharing = [f"Rows begin with about {shared:,} tokens in common, which are computed once."] if shared else []
            return [f"Rows are packed end to end, into batches of {listed} tokens.", *sharing]
        padding = 1 - self.token_count / self.computed_tokens(size)
        listed = ", ".join(" + ".join(map(str, self.shape_at(bucket))) for bucket in self.length_buckets)
        return [f"Batches are {listed} tokens long, and {padding:.0%} of their tokens are padding."]

    def padded(self, rows: RaggedRows, width: int) -> tuple[Array, Array]:
        """Return the rows' ids padded to `width`, and a mask of the tokens that are not padding."""
        mask = np.arange(width) < rows.lengths[:, None]
        mask = mask[:, ::-1] if self.pads_left else mask
        ids = np.full(mask.shape, (self.settings and self.settings.special("pad")) or 0, INT64)
        ids[mask] = np.concatenate([np.empty(0, INT64), *rows])
        return ids, mask

    def batch(self, rows: Array) -> dict[str, Array]:
        given = super().batch(rows)
        if TOKENS in given:
            tokens = cast(RaggedRows, given.pop(TOKENS))
            ids, mask = self.padded(tokens, int(self.bucket_for(tokens.lengths.max(initial=0))))
            if self.packed_lengths:
                given[PACKED_LENGTH] = np.full(len(rows), self._packed_length_for(tokens.lengths))
            if self.shared_length:
                given[SHARED_LENGTH] = np.full(len(rows), self.shared_length)
            if self.scored_share:
                given[SCORED_SHARE] = np.full(len(rows), self.scored_share)
        else:
            ids = given.pop(self.text_inputs.ids)
            mask = given.get(self.text_inputs.named("mask") or "", np.ones_like(ids)) != 0
        if TOKEN_LABELS in given:
            given["labels"] = labels = np.zeros_like(ids)
            labels[mask] = np.concatenate([np.empty(0, INT64), *given.pop(TOKEN_LABELS)])
            labels[:] = np.where(labels, labels - 1, IGNORED)
        if self.labeller and "labels" not in given:
            seeds = np.array([(row, *self.epoch_key) for row in rows.tolist()], np.uint64)
            ids, given["labels"] = self.labeller.label(ids, mask, seeds)
        types = self.settings.types_of(ids) if self.settings and self.text_inputs.named("types") else np.zeros_like(ids)
        if FIRST_LENGTHS in given and self.settings:
            of_rows = map(self.settings.pair_types, mask.sum(1).tolist(), given.pop(FIRST_LENGTHS).tolist())
            types = np.zeros_like(ids)
            types[mask] = [token_type for row in of_rows for token_type in row]
        return self.text_inputs.inputs(ids, mask, types) | given

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Return no rows if the tokens and labels were made from text, since they were checked as they were made."""
        return [] if TOKENS in self.arrays else super().extreme_rows(ignored)
