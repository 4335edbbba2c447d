"""Rows of tokens, each with the tokens that a decoder is to write for it."""

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from benday.data.collation.dataset import PackingTraits
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import IGNORED, LEAST_SAVING, PACKED_LENGTH, TOKENS, TextDataset, choose_length_buckets
from benday.ir.network import Signature
from benday.ir.types import INT64, Array

TARGETS = "\0targets"
REFERENCES = "\0references"  # the UTF-8 of each target as it was given, since its tokens may spell less
#: A packed batch can hold a mean length that is so many standard errors above that of its length bucket.
SPARE_DEVIATIONS = 3
DECODER_IDS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"


@dataclass
class TargetDataset(TextDataset):
    """A dataset of sources and targets for an encoder-decoder model.

    A row has one length, by whichever of its two sides is longer for its kind. So each length bucket is a single shape.
    """

    start: int = 0  # the decoder's first token
    decoder: dict[str, Signature] = field(default_factory=dict)  # its inputs
    widths: dict[int, tuple[int, int]] = field(default_factory=dict)  # of sources and targets, by length bucket
    scales: tuple[float, float] = 1, 1
    packed_sources: dict[int, int] = field(default_factory=dict)  # their packed length per row, by length bucket

    @property
    def _sides(self) -> Array:
        return np.maximum([cast(RaggedRows, self.arrays[key]).lengths for key in (TOKENS, TARGETS)], 1)

    def _lengths_of(self, sides: Array) -> Array:
        return np.asarray(np.ceil((sides * np.array(self.scales)[:, None]).max(0)), INT64)

    @property
    def lengths(self) -> Array:
        return self._lengths_of(self._sides)

    @property
    def token_count(self) -> int:
        return int(self._sides.sum())

    @property
    def references(self) -> list[str]:
        return cast(RaggedRows, self.arrays[REFERENCES]).texts()

    def arrange(self, passes: float) -> None:
        assert self.settings is not None
        sides = self._sides
        self.scales = tuple((sides.sum() / sides.sum(1)).tolist())
        lengths, source, target = self.lengths, self.fixed_width, (self.decoder[DECODER_IDS].shape or "??")[1]
        self.length_buckets, self.widths = choose_length_buckets(lengths, passes), {}
        for bucket in self.length_buckets:
            longest = sides[:, lengths <= bucket].max(1).tolist()
            self.widths[bucket] = source or longest[0], target if isinstance(target, int) else longest[1]

    def packed(self, size: int, passes: float, traits: PackingTraits) -> "TargetDataset | None":
        """Return the dataset with its sources packed, if that saves time.

        Batches still go by length, since the targets stay in padded rows.
        """
        if not self.can_pack:
            return None
        sources, length_buckets, by_bucket, saved = self._sides[0], self.bucket_for(self.lengths), {}, 0
        for bucket in np.unique(length_buckets).tolist():
            lengths, width = sources[length_buckets == bucket], self.widths[bucket][0]
            by_bucket[bucket] = min(int(np.ceil(lengths.mean() + SPARE_DEVIATIONS * lengths.std() / size**0.5)), width)
            saved += len(lengths) * (width - by_bucket[bucket])
        return replace(self, packed_sources=by_bucket) if saved > LEAST_SAVING * self.computed_tokens(size) else None

    def describe(self, size: int) -> list[str]:
        if not self.packed_sources:
            return super().describe(size)
        listed = ", ".join(f"{length} + {self.widths[bucket][1]}" for bucket, length in self.packed_sources.items())
        return [f"Sources are packed end to end, so that a row and its target take {listed} tokens."]

    def shape_at(self, bucket: int) -> tuple[int, ...]:
        return self.widths[bucket]

    def batch(self, rows: Array) -> dict[str, Array]:
        sides = [cast(RaggedRows, self.arrays[key][rows]) for key in (TOKENS, TARGETS)]
        longest = self._lengths_of(np.maximum([side.lengths for side in sides], 1)).max(initial=0)
        bucket = int(self.bucket_for(longest))
        (ids, mask), (targets, is_real) = map(self.padded, sides, self.widths[bucket])
        read = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=self.start)
        given = {DECODER_IDS: read, DECODER_MASK: is_real}
        given = {name: given[name].astype(signature.dtype or INT64) for name, signature in self.decoder.items()}
        if bucket in self.packed_sources:
            given[PACKED_LENGTH] = np.full(len(rows), self.packed_sources[bucket])
        labels = np.where(is_real, targets, IGNORED)
        return self.text_inputs.inputs(ids, mask, np.zeros_like(ids)) | given | {"labels": labels}
