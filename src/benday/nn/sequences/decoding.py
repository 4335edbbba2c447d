"""The layout of a step of generation."""

from benday.base.errors import ModelError
from benday.nn import functional as F
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout
from benday.nn.tensor import Tensor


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
    ) -> Tensor:
        if not causal:
            raise ModelError("This model's attention sees later tokens, so it cannot generate. Give a causal model.")
        scale = int(queries.shape[-1]) ** -0.5 if scale is None else scale
        bias = None if bias is None else bias.transpose(0, 1)
        return self._cache.attend(queries, keys, values, float(scale), window, bias).transpose(1, 2).flatten(2)
