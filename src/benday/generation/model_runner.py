"""What gives the logits of each next token."""

from collections.abc import Generator, Sequence
from typing import Protocol

import numpy as np

from benday.ir.types import INT64, Array

Rows = Sequence[Sequence[int]]
#: It yields logits as [row, token], and is sent the token that each row goes on with.
Logits = Generator[Array, Array, None]


class ModelRunner(Protocol):
    """Runs a model on a batch of prompts, and gives the logits of each next token."""

    longest: int | None  # the most tokens that it has positions for
    has_encoder: bool

    def rows_at_once(self, prompt: int, new_tokens: int) -> int: ...

    def logits(self, prompts: Rows, start: int | None, new_tokens: int) -> Logits:
        """Yield the logits for each new token.

        `start` is the decoder's first token, if the prompts go to an encoder.
        """


def rounded(size: int, least: int, most: int | None = None, factor: int = 2) -> int:
    """Round `size` up to `least` times a power of `factor`, but not beyond `most`.

    Each size needs a compile, so there must be few.
    """
    while least < size:
        least *= factor
    return min(least, most or least)


def padded(rows: Rows, length: int, at_left: bool = False) -> tuple[Array, Array]:
    """Return the rows padded to `length`, and their mask."""
    ids, mask = np.zeros((2, len(rows), length), INT64)
    for number, row in enumerate(rows):
        place = number, slice(length - len(row), length) if at_left else slice(len(row))
        ids[place], mask[place] = row, 1
    return ids, mask
