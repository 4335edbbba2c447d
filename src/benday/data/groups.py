"""Rows of two or three texts, each of which the model reads by itself."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from benday.data.dataset import Dataset
from benday.data.texts import TextDataset, choose_edges
from benday.ir.types import Array

#: For each row, the numbers of its texts. Equal texts have one number.
MEMBERS = "\0members"


@dataclass
class GroupDataset(Dataset):
    """A batch has each row's texts one after the other. Without scores, its labels are their numbers."""

    texts: TextDataset

    def full_digest(self) -> str:
        return f"{super().full_digest()} {self.texts.full_digest()}"

    @property
    def _lengths(self) -> Array:
        return np.asarray(self.texts.lengths[self.arrays[MEMBERS]].max(1))

    def arrange(self, passes: float) -> None:
        self.texts = replace(self.texts)  # the other side of a split has the same texts, and lengths of its own
        self.texts.arrange(passes)
        if not self.texts.fixed_width:
            self.texts.edges = choose_edges(self._lengths, passes * self.arrays[MEMBERS].shape[1])

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> list[Array]:
        """Rows of like lengths go together, since one long text sets the length of all in its batch."""
        order = np.concatenate(super().batches(size, shuffle, whole))
        lengths = self._lengths[order]
        order = order[np.argsort(-(self.texts.edge_for(lengths) if shuffle else lengths), kind="stable")]
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        if not shuffle:
            return list(map(np.sort, batches))
        batches = batches if "labels" in self.arrays else self._without_shared_texts(batches, size)
        return [batches[each] for each in shuffle.permutation(len(batches))]

    def _without_shared_texts(self, plain: list[Array], size: int) -> list[Array]:
        """A row that fits no batch waits for the next epoch."""
        batches, waiting, later = [], list[int](), iter(np.concatenate(plain).tolist())
        for _ in plain:
            chosen, seen, passed = list[int](), set[int](), list[int]()
            while len(chosen) < size and (row := waiting.pop() if waiting else next(later, None)) is not None:
                is_new = seen.isdisjoint(own := self.arrays[MEMBERS][row].tolist())
                (chosen if is_new else passed).append(row)
                seen.update(own if is_new else ())
            waiting += passed
            batches.append(np.array(chosen))
        return batches

    def batch(self, rows: Array) -> dict[str, Array]:
        own = super().batch(rows)
        return self.texts.batch(own[MEMBERS].ravel()) | {"labels": own.get("labels", own[MEMBERS])}

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        return []
