"""A packed layout in which rows that begin alike have those tokens once.

In a causal model without dropout, a token's activations depend only on its row up to there. The rows of a batch thus
form a tree, and the packed row holds that tree depth first: the rows in lexicographic order, each without the tokens
that an earlier one already has. The rows that share a token are neighbours in that order, so they are a range of
segments. `data/collation/prefixes.py` counts the same tokens before the step.
"""

from __future__ import annotations

from functools import cached_property

from benday.nn import functional as F
from benday.nn.operations.indexing import CopyTokens, MoveTokens
from benday.nn.sequences.layout import DeltaRuleInputs, PackedLayout, SequenceLayout, attention, sources_for
from benday.nn.tensor import Tensor, apply

#: It stands for padding where rows are compared, and is below every token id.
NO_TOKEN = -(2**62)


class NotCausalError(Exception):
    """A model mixes tokens in another way than causal attention, so its rows cannot share prefixes."""


def _compare_rows(input_ids: Tensor, is_packed: Tensor) -> tuple[Tensor, Tensor]:
    """Return two [row, other row] matrices: the length of their common prefix, and whether the other sorts first.

    Equal rows sort by their numbers.
    """
    batch, length = input_ids.shape
    ids, rows = F.where(is_packed, input_ids, NO_TOKEN), F.arange(batch)
    own, other = ids[:, None], ids[None]
    # One minimum finds both: twice the position of the first difference, plus one unless the other row comes first.
    if_equal = 2 * length + (rows >= rows[:, None]).long()
    difference = F.where(own == other, if_equal[..., None], 2 * F.arange(length) + (other > own).long()).amin(2)
    return (difference // 2).minimum(is_packed.long().sum(1)[:, None]), difference % 2 == 0


class SharedPrefixLayout(PackedLayout):
    """The distinct tokens of all rows, [1, packed_length], and then filler. Each row is padded on the right."""

    def __init__(self, input_ids: Tensor, attention_mask: Tensor, packed_length: int) -> None:
        batch, length = attention_mask.shape
        SequenceLayout.__init__(self, length, attention_mask)
        positions = F.arange(length)
        common, is_earlier = _compare_rows(input_ids, self._is_packed)

        # Each token belongs to the first row that has it. A row's own tokens follow those of all earlier rows.
        inherited = F.where(is_earlier, common, 0).amax(1)[:, None]
        is_own = self._is_packed & (positions >= inherited)
        starts = F.where(is_earlier, is_own.long().sum(1), 0).sum(1)[:, None]
        self._own_places = F.where(is_own, starts + positions - inherited, -1)
        self._sources = sources_for(self._own_places, packed_length)

        has_it_too = positions < common[..., None]  # [row, other row, position]
        sorted_places = is_earlier.long().sum(1)[:, None]  # each row's place in the order, which is its segment
        self._places = F.where(has_it_too, self._own_places, -1).amax(1)
        self._segments = self._segments_from(sorted_places.expand(batch, length))
        self._last_segments = self._segments_from(F.where(has_it_too, sorted_places, 0).amax(1))
        #: The token ids in this layout.
        self.input_ids = self._of_owners(input_ids)

    def _of_owners(self, x: Tensor) -> Tensor:
        """Pack a tensor with padded rows, taking each token's entry from the first row that has it."""
        return apply(MoveTokens(), x, self._sources, self._own_places)

    def _segments_from(self, segments: Tensor) -> Tensor:
        """Pack the padded rows' `segments`, [batch, length], into a vector. The filler is a segment of its own."""
        return F.where(self._sources < 0, segments.shape[0], self._of_owners(segments)).int().flatten()

    @cached_property
    def _places_in_window(self) -> dict[str, Tensor]:
        positions = self.positions.int().flatten()
        return {"query_positions": positions.unsqueeze(1), "key_positions": positions.unsqueeze(0)}

    def pack(self, x: Tensor) -> Tensor:
        """Refuse: what a model has computed from whole rows may differ between the rows that share a token."""
        raise NotCausalError

    def unpack(self, x: Tensor) -> Tensor:
        return apply(CopyTokens(), x, self._places, self._sources)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *,
        causal: bool = False,
        window: int | None = None,
        bias: Tensor | None = None,
        scale: float | None = None,
        dropout_p: float = 0,
        softcap: float = 0,
    ) -> Tensor:
        if not causal or bias is not None:  # attention with a bias runs on padded rows, and is then packed
            raise NotCausalError
        places = {
            "query_segments": self._segments.unsqueeze(1),
            "key_segments": self._segments.unsqueeze(0),
            "last_segments": self._last_segments.unsqueeze(0),
        }
        if window is not None:  # other rows lie between a prefix and the rest of a row
            places |= self._places_in_window
        return attention(queries, keys, values, scale, dropout_p, (window, 0), softcap, **places)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Refuse: the token before one in the packed row may be of another row."""
        raise NotCausalError

    def gated_delta_rule(self, inputs: DeltaRuleInputs) -> Tensor:
        """Refuse: the state would have to branch where the rows do."""
        raise NotCausalError
