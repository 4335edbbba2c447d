"""A few trainable rows in a frozen embedding or output head, as in PEFT's trainable tokens."""

from collections.abc import Sequence

import numpy as np

from benday.ir.types import INT64
from benday.nn import functional as F
from benday.nn.layers.linear import Embedding
from benday.nn.module import Module, Wrapper, unwrapped
from benday.nn.parameter import Parameter
from benday.nn.tensor import Tensor


class TrainableTokens(Wrapper):
    """`token_rows` holds what is added to the rows of `tokens`. Layers with a tied weight share it.

    The weight itself is never copied and gets no gradient: an embedding adds the change of the row that it finds, and
    a head adds the change of those tokens' logits.
    """

    def __init__(self, base_layer: Module, tokens: Sequence[int], token_rows: Parameter) -> None:
        super().__init__(base_layer)
        self.tokens, self.token_rows = list(tokens), token_rows

    def forward(self, input: Tensor) -> Tensor:
        output, is_embedding = self.base_layer(input), isinstance(unwrapped(self), Embedding)
        # Every other token takes the first row, which is zero.
        changes = F.cat([F.zeros(1, self.token_rows.shape[1]), self.token_rows])
        row_of_token = np.zeros(self.num_embeddings if is_embedding else self.out_features, INT64)
        row_of_token[self.tokens] = np.arange(1, len(self.tokens) + 1)
        if is_embedding:
            return output + changes[F.tensor(row_of_token)[input]]
        return output + F.linear(input, changes)[..., row_of_token]
