"""Normalization layers."""

from collections.abc import Sequence
from typing import ClassVar

from benday.base.errors import InputError
from benday.ir.types import INT64, require
from benday.nn import functional as F
from benday.nn.module import Module
from benday.nn.parameter import Buffer, Parameter
from benday.nn.tensor import Tensor
from benday.nn.value import checking


def _as_shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)


class LayerNorm(Module):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self.weight = Parameter.empty(*self.normalized_shape).fill_(1) if elementwise_affine else None
        self.bias = Parameter.empty(*self.normalized_shape) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self.weight = Parameter.empty(*self.normalized_shape).fill_(1) if elementwise_affine else None

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = Parameter.empty(num_channels).fill_(1) if affine else None
        self.bias = Parameter.empty(num_channels) if affine else None

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm(Module):
    """`num_batches_tracked` is there so that PyTorch's state dicts fit. Training does not count it up."""

    ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        if not isinstance(momentum, int | float):
            raise InputError(f"momentum is {momentum!r}. A cumulative average is not implemented, so give a number.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = Parameter.empty(num_features).fill_(1) if affine else None
        self.bias = Parameter.empty(num_features) if affine else None
        self.running_mean = Buffer.empty(num_features) if track_running_stats else None
        self.running_var = Buffer.empty(num_features).fill_(1) if track_running_stats else None
        self.num_batches_tracked = Buffer.empty(dtype=INT64) if track_running_stats else None

    def forward(self, input: Tensor) -> Tensor:
        with checking(type(self).__name__, input):
            require(input.ndim in self.ranks, f"its input needs {' or '.join(map(str, self.ranks))} axes")
        statistics = self.running_mean, self.running_var
        return F.batch_norm(input, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps)


class BatchNorm1d(BatchNorm):
    ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    ranks = (4,)
