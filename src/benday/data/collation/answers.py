"""The data of tasks that learn from a judgement of answers: pairs of answers, and prompts to sample answers for."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from benday.data.collation.dataset import Dataset, hash_rows
from benday.data.collation.groups import MEMBERS, GroupDataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import IGNORED, RESERVED_TOKENS, TOKENS
from benday.ir.types import INT64, Array

#: For each prompt: its row's cells as the bytes of a JSON object, and its place in the file.
CELLS, PLACE = "\0cells", "\0place"


@dataclass
class AnswerPairs(GroupDataset):
    """Each row is two sequences with one prompt. A batch has them in turn, with labels for their answers."""

    #: The arrays of `texts` that a model has computed. They follow from the rest, so a digest leaves them out.
    derived: tuple[str, ...] = ()

    @property
    def lacks_scores(self) -> bool:
        return any(np.isnan(self.texts.arrays[name][self.arrays[MEMBERS]]).any() for name in self.derived)

    def digest(self) -> str:
        given = {name: array for name, array in self.texts.arrays.items() if name not in self.derived}
        return f"{Dataset.digest(self)} {replace(self.texts, arrays=given).digest()}"

    def row_hashes(self) -> Array:
        return hash_rows(self.texts.row_hashes()[self.arrays[MEMBERS]])

    def input_hashes(self) -> Array:
        return np.asarray(self.texts.input_hashes()[self.arrays[MEMBERS][:, 0]])

    def batch(self, rows: Array) -> dict[str, Array]:
        return self.texts.batch(self.arrays[MEMBERS][rows].ravel())


@dataclass
class PromptDataset(Dataset):
    """Prompts, each of which gets `samples` answers. All its batches have one shape, whatever the answers' lengths."""

    text_inputs: TextInputs
    padding_id: int
    samples: int
    max_new_tokens: int

    @property
    def prompts(self) -> RaggedRows:
        return cast(RaggedRows, self.arrays[TOKENS])

    def digest(self) -> str:
        return f"{super().digest()} {self.max_new_tokens}"

    def input_hashes(self) -> Array:
        return hash_rows(self.prompts)

    def row_hashes(self) -> Array:
        return hash_rows(self.prompts, self.arrays[CELLS])

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        return []

    def _text(self, name: str, row: int) -> str:
        return bytes(self.arrays[name][row].astype(np.uint8)).decode()

    def cells_of(self, row: int) -> dict[str, Any]:
        return dict(json.loads(self._text(CELLS, row)))

    def place_of(self, row: int) -> str:
        return self._text(PLACE, row)

    def with_answers(self, rows: Array, answers: Sequence[Sequence[int]]) -> dict[str, Array]:
        """Return the batch in which each of those prompts is followed by `samples` of the answers, in their order."""
        longest = int(self.prompts.lengths.max())
        ids = np.full((len(answers), longest + self.max_new_tokens), self.padding_id, INT64)
        mask, labels = np.zeros(ids.shape, bool), np.full_like(ids, IGNORED)
        for number, (row, answer) in enumerate(zip(rows.repeat(self.samples).tolist(), answers, strict=True)):
            start, end = len(self.prompts[row]), len(self.prompts[row]) + len(answer)
            ids[number, :end], mask[number, :end] = [*self.prompts[row], *answer], True
            labels[number, start:end] = answer
        is_first = np.arange(len(answers)) % self.samples == 0
        reserved = self.max_new_tokens + longest * is_first  # the others share the first one's prompt
        return self.text_inputs.inputs(ids, mask, np.zeros_like(ids)) | {"labels": labels, RESERVED_TOKENS: reserved}

    def batch(self, rows: Array) -> dict[str, Array]:
        """Return a batch with empty answers."""
        return self.with_answers(rows, [[]] * (len(rows) * self.samples))
