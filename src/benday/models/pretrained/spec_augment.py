"""SpecAugment, which hides random spans of a sound's frames or features in training."""

from benday import nn
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import dropout
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.operations.sizes import Size

DEFAULTS = {"mask_time_prob": 0.05, "mask_time_length": 10, "mask_feature_prob": 0.0, "mask_feature_length": 10}


class RandomSpans(nn.Module):
    """Each place starts a span by chance. There is no least number of spans, which would hide a short clip whole."""

    def __init__(self, config: Config, axis: str) -> None:
        share, self.length = config[f"mask_{axis}_prob"], config[f"mask_{axis}_length"]
        self.dropout = dropout(share / self.length if config["apply_spec_augment"] and share else 0)

    def forward(self, batch: Size, size: Size) -> Tensor:
        started = (self.dropout(F.ones(batch, size)) == 0).long().cumsum(1)
        return started > F.pad(started, (self.length, 0))[:, : -self.length]


class SpecAugment(nn.Module):
    """It takes [batch, frames, features]. A hidden frame becomes `filler`, and a hidden feature zero."""

    def __init__(self, config: Config) -> None:
        self.frames, self.features = RandomSpans(config, "time"), RandomSpans(config, "feature")

    def forward(self, x: Tensor, filler: Tensor | float = 0) -> Tensor:
        if self.frames.dropout.p:
            x = F.where(self.frames(x.shape[0], x.shape[1]).unsqueeze(2), filler, x)
        if self.features.dropout.p:
            x = F.where(self.features(x.shape[0], x.shape[2]).unsqueeze(1), 0, x)
        return x
