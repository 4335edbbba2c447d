"""What mixtures of experts share: their settings, the usual block, and the loss that balances their load."""

from collections.abc import Sequence
from dataclasses import dataclass

from benday import nn
from benday.base.errors import ModelError
from benday.models.pretrained.layers import Activation
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.layers.experts import Experts, Router, Routing
from benday.nn.sequences.layout import SequenceLayout


@dataclass(frozen=True)
class ExpertSettings:
    """The experts of one layer."""

    count: int
    per_token: int
    hidden_size: int
    intermediate_size: int  # of each
    activation: Activation
    normalizes: bool = True  # whether the weights of a token's experts are scaled to a sum of one

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count:
            raise ModelError(f"config.json sends each token to {self.per_token} of {self.count} experts. Fix it.")

    def experts(self) -> Experts:
        return Experts(self.count, self.hidden_size, self.intermediate_size, self.activation)


class SparseMoeBlock(nn.Module):
    """A router and its experts, in the place of a feed-forward layer. The router is the attribute `router_name`."""

    def __init__(self, settings: ExpertSettings, router_name: str = "gate") -> None:
        self.settings, self.router_name = settings, router_name
        self.add_module(router_name, Router(settings.hidden_size, settings.count))
        self.experts = settings.experts()

    def forward(self, x: Tensor) -> Tensor:
        routing = Routing(getattr(self, self.router_name)(x), self.settings.per_token)
        return self.experts(x, routing, routing.weights(self.settings.normalizes))


class LoadBalancingLoss(nn.Module):
    """The Switch Transformer's auxiliary loss, over all layers' tokens together, as transformers computes it.

    It is least when the experts get equal shares of the tokens and of the probability.
    """

    def forward(self, routings: Sequence[Routing], layout: SequenceLayout) -> Tensor:
        is_token = layout.is_token.unsqueeze(2)
        count = (is_token.float().sum() * len(routings)).maximum(1)

        def mean(of_layers: Sequence[Tensor]) -> Tensor:
            return F.where(is_token, layout.unpack(sum(of_layers[1:], of_layers[0])), 0).sum((0, 1)) / count

        token_shares = mean([routing.is_chosen.float() for routing in routings])
        probability_shares = mean([routing.probabilities for routing in routings])
        return (token_shares * probability_shares).sum() * token_shares.shape[0]
