"""The short convolution over tokens that hybrid models have."""

from benday import nn
from benday.nn import Tensor
from benday.nn.sequences.layout import SequenceLayout


class CausalConv1d(nn.Module):
    """A depthwise `Conv1d` that sees each token and the few before it. It takes [batch, length, channels]."""

    def __init__(self, channels: int, kernel_size: int, bias: bool) -> None:
        self.weight = nn.Parameter.empty(channels, 1, kernel_size)
        self.bias = nn.Parameter.empty(channels) if bias else None

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        mixed = layout.convolve(x, taps=self.weight[:, 0].flip(1).t())
        return mixed if self.bias is None else mixed + self.bias
