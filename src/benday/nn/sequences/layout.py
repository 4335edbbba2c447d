"""How a batch's tokens are laid out: in padded rows, packed into one row, or a few at a time for decoding.

A text model takes its layout as an argument of `forward`, and learns of positions and of other tokens only through
it. So one `forward` serves all three, and no layer can leak from one packed row into the next.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from benday.base.errors import ModelError
from benday.ir.types import INT64
from benday.nn import functional as F
from benday.nn.operations.attention import Attention
from benday.nn.operations.indexing import IndexCopy, MoveTokens
from benday.nn.operations.recurrence import CausalConv, GatedDeltaRule
from benday.nn.operations.sizes import Size
from benday.nn.tensor import Tensor, apply

#: It is added to the scores of padding. It is finite, so that a query which sees nothing else has no NaN.
PADDING_BIAS = -1e30


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Turn [batch, length, heads * features] into [batch, heads, length, features]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


class DeltaRuleInputs(NamedTuple):
    """What the gated delta rule reads. `ops/layers/delta_rule.py` defines it."""

    queries: Tensor  # [batch, length, heads, features], as are the next two
    keys: Tensor
    values: Tensor
    log_decays: Tensor  # [batch, length, heads], as is the next
    betas: Tensor

    def starting_anew_at(self, is_first: Tensor) -> DeltaRuleInputs:
        """Return inputs with which the state is cleared before each token that `is_first`, [batch, length]."""
        return self._replace(log_decays=F.where(is_first.unsqueeze(2), -math.inf, self.log_decays))


class ImageBlocks(NamedTuple):
    """Runs of tokens that all see each other, even in causal attention, as those of an image do in Gemma 3."""

    offsets: Tensor  # in the layout: each token's number within its block, from 1, or 0 if it is in none
    length: int  # of each block


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None,
    dropout_p: float,
    band: tuple[int | None, int | None] = (None, None),
    softcap: float = 0,
    **operands: Tensor | None,
) -> Tensor:
    """Return attention as [batch, length, width]. The `operands` are those of the operation `Attention`."""
    given = {name: operand for name, operand in operands.items() if operand is not None}
    scale = int(queries.shape[-1]) ** -0.5 if scale is None else scale
    operation = Attention(float(scale), tuple(given), *band, dropout=float(dropout_p), softcap=float(softcap))
    return apply(operation, queries, keys, values, *given.values()).transpose(1, 2).flatten(2)


class SequenceLayout:
    """Rows of one length, [batch, length]. `attention_mask` is 0 for their padding, if they have any."""

    image_blocks: ImageBlocks | None = None

    def __init__(self, length: Size, attention_mask: Tensor | None = None) -> None:
        self.length, self._attention_mask = length, attention_mask

    @cached_property
    def positions(self) -> Tensor:
        """Each token's position in its row, shaped to broadcast against the token ids."""
        return F.arange(self.length).unsqueeze(0)

    @cached_property
    def axis_positions(self) -> Tensor:
        """`positions` with a last axis of three: time, height and width. A token of text is equally far along each."""
        return self.positions.unsqueeze(2).expand(-1, -1, 3)

    @cached_property
    def row_lengths(self) -> Tensor:
        """A vector of one length for all rows, or of one for each. Some rotary embeddings stretch with it."""
        return F.tensor(self.length).reshape(1)

    @cached_property
    def relative_positions(self) -> Tensor:
        """[queries, keys]: by how much a key's position exceeds a query's. `attend` takes a `bias` made from these."""
        positions = F.arange(self.length)
        return positions - positions.unsqueeze(1)

    @cached_property
    def is_token(self) -> Tensor:
        """[batch, length]: where the padded rows are not padding."""
        assert self._attention_mask is not None
        return self._attention_mask.bool()

    @cached_property
    def padding_bias(self) -> Tensor | None:
        if self._attention_mask is None:
            return None
        return F.where(self.is_token, 0.0, PADDING_BIAS)[:, None, None, :]

    def pack(self, x: Tensor) -> Tensor:
        """Bring a tensor with padded rows, [batch, length, ...], into this layout."""
        return x

    def unpack(self, x: Tensor) -> Tensor:
        """Bring a tensor in this layout into padded rows."""
        return x

    def tokens_to_score(self, hidden: Tensor) -> Tensor:
        """Return the hidden states for which a language model needs logits."""
        return hidden

    def first_token(self, hidden: Tensor) -> Tensor:
        return hidden[:, 0]

    def token_at(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """Return the hidden state at one position of each row."""
        return hidden[F.arange(hidden.shape[0]), positions]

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
        """Return self-attention within each row, from [batch, heads, length, features] to [batch, length, width].

        A query sees the keys that are at most `window` positions away. `bias` is [heads, queries, keys], for all
        rows or with a first axis for each padded row. With a `softcap`, a tanh keeps each score within that.
        """
        operands = {"bias": bias, "offset": self.padding_bias}
        if self.image_blocks:
            operands |= _seen_from_block_on(self.image_blocks, F.tensor(self.length).reshape(1, 1))
        return attention(queries, keys, values, scale, dropout_p, self._band(causal, window), softcap, **operands)

    def _band(self, causal: bool, window: int | None) -> tuple[int | None, int | None]:
        """Return how many positions a key may lie before and after its query."""
        if not causal and self.image_blocks:
            raise ModelError("This model's attention sees later tokens, so it cannot answer. Give a causal model.")
        if not causal:
            return window, window
        return window, self.image_blocks.length - 1 if self.image_blocks else 0

    def cross_attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *, scale: float | None = None, dropout_p: float = 0
    ) -> Tensor:
        """Return the attention of a decoder's queries, in rows, to the keys and values of this layout's tokens."""
        return attention(queries, keys, values, scale, dropout_p, bias=self.padding_bias)

    def without_padding(self, x: Tensor) -> Tensor:
        """Return [batch, length, width] with zeros for any padding that a convolution or a recurrence could read."""
        return x if self._attention_mask is None else F.where(self.is_token.unsqueeze(2), x, 0)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Return the sum over n of `taps[n]` times the token that is n places earlier in the row, for each channel."""
        return apply(CausalConv(), x, taps)

    def gated_delta_rule(self, inputs: DeltaRuleInputs) -> Tensor:
        """Return the gated delta rule within each row, as [batch, length, heads, features]."""
        return apply(GatedDeltaRule(), *inputs)


def _seen_from_block_on(blocks: ImageBlocks, row_ends: Tensor) -> dict[str, Tensor]:
    """Return segments by which a key is seen from itself or from the start of its block, up to the end of its row."""
    places = F.arange(blocks.offsets.shape[1])
    starts = places - (blocks.offsets - 1).maximum(0)
    return {
        "query_segments": places.int().unsqueeze(1),
        "key_segments": starts.int()[:, None, None],
        "last_segments": row_ends.maximum(places).int()[:, None, None],
    }


def sources_for(places: Tensor, packed_length: int) -> Tensor:
    """Invert the `places` that tokens have in a packed row. In both directions, -1 stands for none."""
    # All padding is written to one spare place at the start.
    nowhere, targets = F.full([packed_length + 1], -1, INT64), places.flatten() + 1
    return apply(IndexCopy(), nowhere, targets, F.arange(targets.shape[0]))[None, 1:]


class PackedLayout(SequenceLayout):
    """The tokens of all rows end to end, [1, packed_length], and then filler. Each row is padded on the right."""

    def __init__(self, attention_mask: Tensor, packed_length: int) -> None:
        batch, length = attention_mask.shape
        super().__init__(length, attention_mask)
        places = self._is_packed.flatten().cumsum(0).reshape(batch, length) - 1
        #: The place of each token of the padded rows in the packed one, or -1 for padding.
        self._places = F.where(self._is_packed, places, -1)
        #: The flat number in the padded rows of each packed token, or -1 for filler.
        self._sources = sources_for(self._places, packed_length)
        self._segments = F.where(self._sources < 0, batch, self._sources // length).int().flatten()

    @cached_property
    def _is_packed(self) -> Tensor:
        """[batch, length]: the tokens that have a place. A row of padding still has one."""
        return self.is_token | (F.arange(self.length) == 0)

    @cached_property
    def positions(self) -> Tensor:
        return self._sources.maximum(0) % self.length

    def pack(self, x: Tensor) -> Tensor:
        return apply(MoveTokens(), x, self._sources, self._places)

    def unpack(self, x: Tensor) -> Tensor:
        return apply(MoveTokens(), x, self._places, self._sources)

    def first_token(self, hidden: Tensor) -> Tensor:
        return hidden[:, self._places[:, 0]].squeeze(0)

    def token_at(self, hidden: Tensor, positions: Tensor) -> Tensor:
        # A position in the padding stands for the row's last token, which is all that a row of padding has.
        positions = positions.minimum(self._is_packed.long().sum(1) - 1)
        return hidden[:, super().token_at(self._places, positions)].squeeze(0)

    def _in_rows(self, heads: Tensor) -> Tensor:
        return self.unpack(heads.transpose(1, 2)).transpose(1, 2)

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
        band = self._band(causal, window)
        if bias is not None:  # it would be as large as the square of the packed row, so attention alone is padded
            queries, keys, values = self._in_rows(queries), self._in_rows(keys), self._in_rows(values)
            return self.pack(
                attention(queries, keys, values, scale, dropout_p, band, softcap, bias=bias, offset=self.padding_bias)
            )
        segments = {"query_segments": self._segments.unsqueeze(1), "key_segments": self._segments.unsqueeze(0)}
        if self.image_blocks:
            row_ends = self._places.amax(1, keepdim=True).expand_as(self._places)
            segments = _seen_from_block_on(self.image_blocks, self.pack(row_ends))
        return attention(queries, keys, values, scale, dropout_p, band, softcap, **segments)

    def cross_attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, *, scale: float | None = None, dropout_p: float = 0
    ) -> Tensor:
        return super().cross_attend(
            queries, self._in_rows(keys), self._in_rows(values), scale=scale, dropout_p=dropout_p
        )

    def without_padding(self, x: Tensor) -> Tensor:
        return x

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        return apply(CausalConv(), x, taps, self.positions)

    def gated_delta_rule(self, inputs: DeltaRuleInputs) -> Tensor:
        return super().gated_delta_rule(inputs.starting_anew_at(self.positions == 0))
