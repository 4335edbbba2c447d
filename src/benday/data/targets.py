"""Rows of tokens, each with the tokens that a decoder is to write for it."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np

from benday.data.ragged import PackedRows
from benday.data.texts import IGNORED, TOKENS, TextDataset, choose_edges
from benday.ir.network import Signature
from benday.ir.types import INT64, Array

TARGETS = "\0targets"
REFERENCES = "\0references"  # the UTF-8 of each target as it was given, since its tokens may spell less
DECODER_IDS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"


@dataclass
class TargetDataset(TextDataset):
    """A row has one length, by whichever of its two sides is longer for its kind. So each edge is a single shape."""

    start: int = 0  # the decoder's first token
    decoder: dict[str, Signature] = field(default_factory=dict)  # its inputs
    widths: dict[int, tuple[int, int]] = field(default_factory=dict)  # of sources and targets, by edge
    scales: tuple[float, float] = 1, 1

    @property
    def _sides(self) -> Array:
        return np.maximum([cast(PackedRows, self.arrays[key]).lengths for key in (TOKENS, TARGETS)], 1)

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
        return [each.astype(np.uint8).tobytes().decode() for each in self.arrays[REFERENCES]]

    def arrange(self, passes: float) -> None:
        assert self.settings is not None
        sides = self._sides
        self.scales = tuple((sides.sum() / sides.sum(1)).tolist())
        lengths, source, target = self.lengths, self.fixed_width, (self.decoder[DECODER_IDS].shape or "??")[1]
        self.edges, self.widths = choose_edges(lengths, passes), {}
        for edge in self.edges:
            longest = sides[:, lengths <= edge].max(1).tolist()
            self.widths[edge] = source or longest[0], target if isinstance(target, int) else longest[1]

    def shape_at(self, edge: int) -> tuple[int, ...]:
        return self.widths[edge]

    def batch(self, rows: Array) -> dict[str, Array]:
        sides = [cast(PackedRows, self.arrays[key][rows]) for key in (TOKENS, TARGETS)]
        longest = self._lengths_of(np.maximum([each.lengths for each in sides], 1)).max(initial=0)
        (ids, mask), (targets, is_real) = map(self.padded, sides, self.widths[int(self.edge_for(longest))])
        read = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=self.start)
        given = {DECODER_IDS: read, DECODER_MASK: is_real}
        given = {name: given[name].astype(each.dtype or INT64) for name, each in self.decoder.items()}
        labels = np.where(is_real, targets, IGNORED)
        return self.feeder.inputs(ids, mask, np.zeros_like(ids)) | given | {"labels": labels}
