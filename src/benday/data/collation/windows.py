"""Questions on contexts. A long context is cut into windows that overlap, and each window is a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from benday.data.collation.dataset import hash_bytes
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import TextDataset
from benday.data.labels.answers import Question
from benday.ir.types import Array

#: For each row: the number of its question, and the position at which its context's tokens begin.
QUESTION, CONTEXT_START = "\0question", "\0context start"
#: `RaggedRows` with the first character and the end of each of those tokens, in the whole context.
OFFSETS = "\0offsets"
#: Windows share so many tokens, or half of theirs if that is less.
OVERLAP = 128


def windows_over(tokens: int, capacity: int) -> list[range]:
    """Return the tokens of each window, for a context of so many."""
    overlap = min(OVERLAP, capacity // 2)
    firsts = range(0, max(tokens - overlap, 1), capacity - overlap)
    return [range(first, min(first + capacity, tokens)) for first in firsts]


@dataclass
class WindowDataset(TextDataset):
    """Its `labels` have the first and the last token of each row's answer, or zeros if that is not in the window."""

    questions: Sequence[Question] = field(default_factory=list)

    def offsets_of(self, row: int) -> Array:
        return np.asarray(cast(RaggedRows, self.arrays[OFFSETS])[row].reshape(-1, 2))

    @property
    def answers_are_texts(self) -> bool:
        return True

    def row_hashes(self) -> Array:
        """The windows of a question always stay together."""
        return np.asarray(self.arrays[QUESTION])

    def input_hashes(self) -> Array:
        """Questions on one context are no independent evidence, so they are held out together."""
        return hash_bytes(self.questions[number].context.encode() for number in self.arrays[QUESTION].tolist())

    def batch(self, rows: Array) -> dict[str, Array]:
        arrays = super().batch(rows)
        return {name: array for name, array in arrays.items() if name not in (QUESTION, CONTEXT_START, OFFSETS)}
