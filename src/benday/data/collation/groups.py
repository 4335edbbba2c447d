"""Rows of two or more texts, each of which the model reads by itself."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from benday.base.pairs import false_negatives, pair_codes
from benday.data.collation.balancing import balanced_batches
from benday.data.collation.batch_rows import BatchRows
from benday.data.collation.dataset import Dataset, PackingTraits, hash_rows
from benday.data.collation.texts import TextDataset, choose_length_buckets
from benday.ir.types import Array

#: For each row, the numbers of its texts. Equal texts have one number.
MEMBERS = "\0members"


@dataclass
class GroupDataset(Dataset):
    """A batch has each row's texts one after the other.

    Without scores, a row's labels are the numbers of its texts, and then a flag for each of the batch's candidates
    (all positives, then all negatives) that is a false negative for its anchor.
    """

    texts: TextDataset

    def digest(self) -> str:
        return f"{super().digest()} {self.texts.digest()}"

    @property
    def answers_are_texts(self) -> bool:
        return True

    def row_hashes(self) -> Array:
        """Return a hash of each row's pair of texts, which is the same in either order."""
        return hash_rows(np.sort(self.texts.input_hashes()[self.arrays[MEMBERS][:, :2]], axis=1))

    def input_hashes(self) -> Array:
        """Return a hash of each row's anchor. Two anchors count as one if each is paired with the other."""
        pairs = dict.fromkeys(map(tuple, (hashes := self.texts.input_hashes()[self.arrays[MEMBERS][:, :2]]).tolist()))
        merged_into: dict[int, int] = {}

        def representative(anchor: int) -> int:
            while anchor in merged_into:
                parent = merged_into[anchor]
                merged_into[anchor] = merged_into.get(parent, parent)  # this keeps the chains short
                anchor = parent
            return anchor

        for anchor, positive in pairs:
            if (positive, anchor) in pairs and representative(anchor) != representative(positive):
                merged_into[representative(anchor)] = representative(positive)
        return np.array([representative(anchor) for anchor in hashes[:, 0].tolist()], np.int64)

    @property
    def _lengths(self) -> Array:
        return np.asarray(self.texts.lengths[self.arrays[MEMBERS]].max(1))

    def arrange(self, passes: float) -> None:
        self.texts = replace(self.texts)  # the other side of a split has the same texts, and lengths of its own
        self.texts.arrange(passes)
        if not self.texts.fixed_width:
            self.texts.length_buckets = choose_length_buckets(self._lengths, passes * self.arrays[MEMBERS].shape[1])

    def packed(self, size: int, passes: float, traits: PackingTraits) -> "GroupDataset | None":
        if not self.texts.can_pack:
            return None
        members, padded = self.arrays[MEMBERS], self.batches(size)
        buckets = self.texts.bucket_for(padded.reduce(np.maximum, self._lengths))
        padded_tokens = int((padded.sizes * buckets).sum()) * members.shape[1]
        balanced = self._balanced(np.arange(len(self)), size, None)
        batches = BatchRows(members[balanced.rows].ravel(), size * members.shape[1], balanced.order)
        texts = self.texts.packed_as(batches, padded_tokens, passes, traits)
        return replace(self, texts=texts) if texts else None

    def _balanced(self, order: Array, size: int, shuffle: np.random.Generator | None) -> BatchRows:
        return balanced_batches(order, self.texts.lengths[self.arrays[MEMBERS]].sum(1), size, shuffle)

    def describe(self, size: int) -> list[str]:
        return self.texts.describe(size * self.arrays[MEMBERS].shape[1]) if self.texts.packed_lengths else []

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> BatchRows:
        """Return the row numbers of each batch.

        Padded rows of like lengths go together, since one long text sets the length of all in its batch.
        """
        order = super().batches(size, shuffle, whole).rows
        if self.texts.packed_lengths:
            return self._balanced(order, size, shuffle)
        lengths = self._lengths[order]
        order = order[np.argsort(-(self.texts.bucket_for(lengths) if shuffle else lengths), kind="stable")]
        if not shuffle:  # each batch has its rows in the file's order
            order = order[np.lexsort((order, np.arange(len(order)) // size))]
        return BatchRows.cut(order, size).shuffled(shuffle)

    @cached_property
    def _positive_pairs(self) -> Array:
        """The sorted codes of all pairs of an anchor and its positive."""
        return np.unique(pair_codes(self.arrays[MEMBERS][:, 0], self.arrays[MEMBERS][:, 1]))

    def batch(self, rows: Array) -> dict[str, Array]:
        members = self.arrays[MEMBERS][rows]
        if "labels" in self.arrays:
            labels = self.arrays["labels"][rows]
        else:
            labels = np.hstack([members, false_negatives(members, self._positive_pairs)])
        return self.texts.batch(members.ravel()) | {"labels": labels}

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        return []
