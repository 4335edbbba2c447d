"""The layout of a step of generation."""

from benday.base.errors import ModelError
from benday.nn import functional as F
from benday.nn.operations.recurrence import CausalConv, GatedDeltaRule, GatedDeltaState
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import PADDING_BIAS, DeltaRuleInputs, SequenceLayout
from benday.nn.tensor import Tensor, apply


class DecodingLayout(SequenceLayout):
    """A few new tokens of each sequence, which attend to the filled part of its row in a KV cache.

    The tokens are padded on the right, and `last` says which of each entry's is scored. `positions` are their slots in
    the cache, but for padding, which must stay within the model's positions. `row_lengths` counts each sequence's
    tokens.
    """

    def __init__(self, cache: Cache, positions: Tensor, row_lengths: Tensor, last: Tensor) -> None:
        super().__init__(positions.shape[1])
        self._cache, self._last = cache, last
        self.positions, self.row_lengths = positions, row_lengths
        #: [batch, queries, keys], since each entry is at a position of its own. So a bias has the batch second.
        self.relative_positions = F.arange(cache.capacity) - cache.slots.unsqueeze(2)

    def tokens_to_score(self, hidden: Tensor) -> Tensor:
        return self.token_at(hidden, self._last).unsqueeze(1)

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
        if not causal:
            raise ModelError("This model's attention sees later tokens, so it cannot generate. Give a causal model.")
        scale = int(queries.shape[-1]) ** -0.5 if scale is None else scale
        bias = None if bias is None else bias.transpose(0, 1)
        last_seen = self._cache.slots
        if blocks := self.image_blocks:  # a step has all of a block, whose tokens each see up to its end
            last_seen = last_seen + F.where(blocks.offsets > 0, blocks.length - blocks.offsets, 0)
            last_seen = last_seen.minimum(self._cache.capacity - 1)
            if window is not None:  # which still starts from the token itself
                outside = F.where(self.relative_positions < -window, PADDING_BIAS, 0.0).unsqueeze(1)
                bias, window = outside if bias is None else bias + outside, window + blocks.length
        mixed = self._cache.attend(queries, keys, values, last_seen, float(scale), float(softcap), window, bias)
        return mixed.transpose(1, 2).flatten(2)

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """Keep each sequence's last few tokens in the cache. The positions hide those of an earlier sequence."""
        (batch, _, channels), kept = x.shape, int(taps.shape[0]) - 1
        if not kept:
            return super().convolve(x, taps)
        tokens = F.cat([self._cache.state("window", (kept, channels)), x], 1)
        self._cache.set_state("window", tokens[F.arange(batch)[:, None], self._last[:, None] + F.arange(1, kept + 1)])
        return apply(CausalConv(), tokens, taps, F.pad(self.positions, (kept, 0)))[:, kept:]

    def gated_delta_rule(self, inputs: DeltaRuleInputs) -> Tensor:
        """Keep each sequence's state in the cache. Padding neither decays nor changes it."""
        is_token = (F.arange(self.length) <= self._last.unsqueeze(1)).unsqueeze(2)
        log_decays, betas = (F.where(is_token, x, 0) for x in (inputs.log_decays, inputs.betas))
        inputs = inputs._replace(log_decays=log_decays, betas=betas).starting_anew_at(self._cache.slots == 0)
        heads, width = inputs.values.shape[2:]
        state = self._cache.state("recurrent_state", (heads, inputs.keys.shape[3], width))
        results = apply(GatedDeltaRule(), *inputs, state)
        self._cache.set_state("recurrent_state", apply(GatedDeltaState(), results, state))
        return results
