"""A mixture of experts: routing, and linear layers that have a matrix for each expert."""

import math
from collections.abc import Callable
from typing import NamedTuple

from benday.ir.types import INT64
from benday.nn import functional as F
from benday.nn.layers.linear import KeptLinear, Linear
from benday.nn.module import Module
from benday.nn.operations.experts import CombineTokens, DispatchTokens, GroupedMatMul
from benday.nn.operations.indexing import IndexCopy
from benday.nn.operations.sizes import Size
from benday.nn.tensor import Tensor, apply


class RowGroups(NamedTuple):
    """Which rows of a matrix belong to each expert."""

    offsets: Tensor  # [experts + 1]: where each one's rows begin, and then the number of rows
    most_rows: Size  # that one expert can have

    def matmul(self, x: Tensor, matrices: Tensor, transposed: bool = False) -> Tensor:
        """Multiply each expert's rows by its own matrix. The matrices lie one below the other."""
        return apply(GroupedMatMul(transposed, self.most_rows), x, matrices, self.offsets)


class GroupedLinear(Linear):
    """A linear layer without a bias for each expert. Its weight has their matrices one below the other."""

    def __init__(self, experts: int, in_features: int, out_features: int) -> None:
        super().__init__(in_features, experts * out_features, bias=False)
        self.experts = experts

    def forward(self, input: Tensor, groups: RowGroups) -> Tensor:  # type: ignore[override]
        return groups.matmul(input, self.weight, transposed=True)


class Router(KeptLinear):
    """The layer that scores the experts for each token."""

    def __init__(self, in_features: int, experts: int) -> None:
        super().__init__(in_features, experts, bias=False)


class Routing:
    """Sends each token to the `count` experts with the highest `logits`, which are [batch, length, experts]."""

    def __init__(self, logits: Tensor, count: int) -> None:
        numbers = F.arange(logits.shape[-1])
        scores = F.where(logits == logits, logits.detach(), -math.inf)  # even a NaN must have a rank of its own
        own, other = scores.unsqueeze(-1), scores.unsqueeze(-2)
        ranks = ((other > own) | ((other == own) & (numbers < numbers.unsqueeze(1)))).float().sum(-1)
        self.probabilities, self.is_chosen = logits.softmax(-1), ranks < count
        #: [batch, length, count]: each token's experts, with the best first.
        self.experts = F.where(ranks.unsqueeze(-2) == F.arange(count).unsqueeze(1), numbers, 0).sum(-1)

    def weights(self, normalize: bool) -> Tensor:
        """Return the probabilities of each token's experts, perhaps scaled so that they sum to one."""
        chosen = self.probabilities.gather(-1, self.experts)
        return chosen / chosen.sum(-1, keepdim=True) if normalize else chosen

    def sorted_by_expert(self) -> tuple[RowGroups, Tensor, Tensor]:
        """Sort the pairs of a token and an expert with a stable counting sort.

        Return the experts' groups of rows, the pair in each row, and the row of each pair as [tokens, count].
        """
        is_chosen = self.is_chosen.flatten(0, 1).long()
        offsets = F.pad(is_chosen.sum(0).cumsum(0), (1, 0))
        places = (is_chosen.cumsum(0) - 1 + offsets[:-1]).gather(1, self.experts.flatten(0, 1))
        rows = places.numel()
        pairs = apply(IndexCopy(), F.full([rows], 0, INT64), places.flatten(), F.arange(rows))
        return RowGroups(offsets, most_rows=is_chosen.shape[0]), pairs, places


class Experts(Module):
    """Gated feed-forward layers. A token's result is the weighted sum of those of its own experts."""

    #: That of the running forward pass, once it has come this far. The load-balancing loss reads it.
    routing: Routing

    def __init__(
        self, experts: int, width: int, intermediate_size: int, activation: Callable[[Tensor], Tensor]
    ) -> None:
        self.gate_up_proj = GroupedLinear(experts, width, 2 * intermediate_size)
        self.down_proj = GroupedLinear(experts, intermediate_size, width)
        self.activation = activation

    def forward(self, x: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        """`x` is [batch, length, width], and `weights` has one for each of `routing.experts`."""
        self.routing = routing
        groups, pairs, places = routing.sorted_by_expert()
        sources = pairs // places.shape[1]
        gate, up = self.gate_up_proj(apply(DispatchTokens(), x.flatten(0, 1), sources, places), groups).chunk(2, -1)
        # The weights come before the last product, so that their gradient does not need its wider result.
        hidden = self.activation(gate) * up * weights.flatten()[pairs].unsqueeze(1)
        return apply(CombineTokens(), self.down_proj(hidden, groups), sources, places).reshape(x.shape)
