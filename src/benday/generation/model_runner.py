"""What gives the logits of each next token."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np

from benday.ir.types import INT64, Array

Rows = Sequence[Sequence[int]]


class ModelRunner(Protocol):
    """Runs a model on several sequences at once, each in a numbered row, and gives the logits of their next tokens.

    It serves one batch of prompts at a time, from `reserve` on.
    """

    longest: int | None  # the most tokens that it has positions for
    has_encoder: bool

    def batch_kind(self, prompt_length: int, new_tokens: int) -> Hashable:
        """Return what prompts must have in common to be in one batch."""

    def reserve(self, prompts: Rows, new_tokens: int) -> int:
        """Make room for a batch of prompts of one kind, and return in how many rows they take turns."""

    def prefill(self, row: int, prompt: Sequence[int], start: int | None) -> Array:
        """Begin a sequence in the place of whatever that row had, and return the logits of its first new token.

        `start` is the decoder's first token, if the prompt goes to an encoder.
        """

    def decode(self, tokens: Mapping[int, int]) -> Mapping[int, Array]:
        """Add a token to each of those rows, and return the logits of the next. All other rows have ended."""


def rounded(size: int, least: int, most: int | None = None) -> int:
    """Round `size` up to `least` times a power of two, but not beyond `most`.

    Each size needs a compile, so there must be few.
    """
    while least < size:
        least *= 2
    return min(least, most or least)


def padded(rows: Rows, length: int) -> tuple[Array, Array]:
    """Return the rows padded on the right to `length`, and their mask."""
    ids, mask = np.zeros((2, len(rows), length), INT64)
    for number, row in enumerate(rows):
        ids[number, : len(row)], mask[number, : len(row)] = row, 1
    return ids, mask
