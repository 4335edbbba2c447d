"""Rows of tokens, batched by length into a few shapes."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from benday.data.dataset import Dataset
from benday.data.feeding import Feeder
from benday.data.tokens import TextSettings
from benday.ir.types import INT64, Array

TOKENS = "\0tokens"
IGNORED = -100
#: Compiling a shape takes about as long as training a small encoder on this many tokens.
TOKENS_PER_COMPILE = 4000
MOST_CANDIDATES = 128


def choose_edges(lengths: Array, passes: float) -> list[int]:
    """The lengths to pad to that cost least, in padded tokens and compiles together."""
    step = -(-int(lengths.max()) // MOST_CANDIDATES)
    candidates, counts = np.unique(np.minimum(-(-lengths // step) * step, lengths.max()), return_counts=True)
    covered = np.concatenate([[0], np.cumsum(counts)])
    penalty = max(TOKENS_PER_COMPILE / passes, lengths.sum() / 100)  # nor is a shape worth less than a hundredth
    best: list[tuple[float, list[int]]] = [(0, [])]
    for end, edge in enumerate(candidates.tolist(), 1):
        costs = (cost + penalty + edge * (covered[end] - covered[start]) for start, (cost, _) in enumerate(best))
        best.append(min((cost, [*edges, edge]) for cost, (_, edges) in zip(list(costs), best, strict=True)))
    return best[-1][1]


class Labeller(ABC):
    """Makes labels out of the tokens themselves."""

    is_causal: ClassVar[bool] = False  # no token's label depends on what follows, such as padding

    @abstractmethod
    def label(self, ids: Array, mask: Array, rows: Array) -> tuple[Array, Array]:
        """The ids to feed, and their labels. `rows` are the numbers of the batch's rows."""


@dataclass
class TextDataset(Dataset):
    """Its ids are rows of any length under `TOKENS`, or a matrix under the model's own name for them."""

    feeder: Feeder
    settings: TextSettings | None
    labeller: Labeller | None
    pads_left: bool = False

    edges: list[int] = field(default_factory=list)

    @property
    def lengths(self) -> Array:
        return np.array([max(len(row), 1) for row in self.arrays[TOKENS]])

    def arrange(self, passes: float) -> None:
        if TOKENS in self.arrays and self.settings:
            # With no mask, padding changes a row's result, so every row must always get the same.
            is_free = (self.labeller and self.labeller.is_causal) or self.feeder.named("mask")
            is_fixed = self.feeder.fixed_length or not is_free
            self.edges = [self.settings.max_length] if is_fixed else choose_edges(self.lengths, passes)

    def _padded_length(self, longest: Array | int) -> Array:
        return np.asarray(np.take(self.edges, np.searchsorted(self.edges, longest)))

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> list[Array]:
        """Unless they are shuffled, the longest come first."""
        if len(self.edges) < 2:
            return super().batches(size, shuffle, whole)
        order = np.concatenate(super().batches(size, shuffle, whole))
        order = order[np.argsort(-self._padded_length(self.lengths[order]), kind="stable")]
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        return [batches[each] for each in shuffle.permutation(len(batches))] if shuffle else batches

    def describe(self, size: int) -> list[str]:
        if not self.edges:
            return []
        lengths = self.lengths
        padded = sum(len(rows) * self._padded_length(lengths[rows].max()) for rows in self.batches(size))
        listed = ", ".join(map(str, self.edges))
        return [f"Batches are {listed} tokens long, and {1 - lengths.sum() / padded:.0%} of their tokens are padding."]

    def batch(self, rows: Array) -> dict[str, Array]:
        given = super().batch(rows)
        if TOKENS in given:
            lengths = np.array([len(row) for row in given[TOKENS]], INT64)
            mask = np.arange(int(self._padded_length(lengths.max(initial=0)))) < lengths[:, None]
            mask = mask[:, ::-1] if self.pads_left else mask

            ids = np.full(mask.shape, (self.settings and self.settings.special("pad")) or 0, INT64)
            ids[mask] = np.concatenate([np.empty(0, INT64), *given.pop(TOKENS)])
        else:
            ids = given.pop(self.feeder.ids)
            mask = given.get(self.feeder.named("mask") or "", np.ones_like(ids)) != 0
        if self.labeller and "labels" not in given:
            ids, given["labels"] = self.labeller.label(ids, mask, rows)
        types = self.settings.types_of(ids) if self.settings and self.feeder.named("types") else np.zeros_like(ids)
        return self.feeder.inputs(ids, mask, types) | given

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Tokens and labels that were made from text have been checked as they were made."""
        return [] if TOKENS in self.arrays else super().extreme_rows(ignored)
