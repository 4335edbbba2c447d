"""Linear layers and embeddings."""

import math

from benday.base.errors import InputError
from benday.nn import functional as F
from benday.nn.module import Module
from benday.nn.parameter import Parameter
from benday.nn.tensor import Tensor


def uniform_by_fan_in(parameter: Parameter, fan_in: int) -> Parameter:
    """Draw PyTorch's default for the weights and biases of linear layers and convolutions."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return parameter.uniform_(-bound, bound)


class Linear(Module):
    #: Whether the weight is [in_features, out_features], and not the other way round as in PyTorch.
    fan_in_fan_out = False

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features, self.out_features = in_features, out_features
        shape = (in_features, out_features) if self.fan_in_fan_out else (out_features, in_features)
        self.weight = uniform_by_fan_in(Parameter.empty(*shape), in_features)
        self.bias = uniform_by_fan_in(Parameter.empty(out_features), in_features) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        if not self.fan_in_fan_out:
            return F.linear(input, self.weight, self.bias)
        return input @ self.weight if self.bias is None else input @ self.weight + self.bias


class KeptLinear(Linear):
    """A linear layer that LoRA and quantization leave alone, unless they are given its name."""


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = Parameter.empty(num_embeddings, embedding_dim).normal_()
        if padding_idx is not None:
            if not -num_embeddings <= padding_idx < num_embeddings:
                raise InputError(f"padding_idx is {padding_idx}, and the embedding has {num_embeddings} rows.")
            self.weight.zero_rows_([padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)
