"""Initial values for parameters, with the distributions of `torch.nn.init`."""

import math

import numpy as np

from benday.base.errors import InputError, suggest
from benday.ir.types import Array
from benday.nn.operations.sizes import concrete
from benday.nn.parameter import StoredTensor, next_random_state

#: A truncated distribution whose bounds hold next to nothing is refused after so many rounds.
MOST_REDRAWS = 10_000


def constant_(tensor: StoredTensor, val: float) -> StoredTensor:
    return tensor.fill_(val)


def zeros_(tensor: StoredTensor) -> StoredTensor:
    return tensor.fill_(0)


def ones_(tensor: StoredTensor) -> StoredTensor:
    return tensor.fill_(1)


def uniform_(tensor: StoredTensor, a: float = 0, b: float = 1) -> StoredTensor:
    return tensor.uniform_(a, b)


def normal_(tensor: StoredTensor, mean: float = 0, std: float = 1) -> StoredTensor:
    return tensor.normal_(mean, std)


def trunc_normal_(tensor: StoredTensor, mean: float = 0, std: float = 1, a: float = -2, b: float = 2) -> StoredTensor:
    """Draw from a normal distribution, and draw again what falls outside `a` to `b`."""
    state = next_random_state()

    def draw(shape: tuple[int, ...]) -> Array:
        generator, values = np.random.default_rng(state), np.empty(math.prod(shape))
        outside = np.arange(len(values))
        for _ in range(MOST_REDRAWS):
            values[outside] = generator.normal(mean, std, len(outside))
            outside = outside[(values[outside] < a) | (values[outside] > b)]
            if not len(outside):
                return values.reshape(shape)
        raise InputError(f"Hardly any value with mean {mean} and std {std} lies from {a} to {b}. Widen those bounds.")

    return tensor.initialize(draw)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    slope = 0.01 if param is None else param
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 3 / 4}
    gains |= dict.fromkeys(("linear", "conv1d", "conv2d", "sigmoid"), 1.0)
    if nonlinearity not in gains:
        raise InputError(f"nonlinearity is {nonlinearity!r}. {suggest(nonlinearity, gains)}")
    return gains[nonlinearity]


def _fan(tensor: StoredTensor, mode: str) -> int:
    shape = concrete(tensor.shape)
    if len(shape) < 2 or mode not in ("fan_in", "fan_out"):
        raise InputError(f"A tensor of shape {list(shape)} has no {mode!r}. Give a matrix, and 'fan_in' or 'fan_out'.")
    return max(shape[1 if mode == "fan_in" else 0] * math.prod(shape[2:]), 1)


def _uniform_with_std(tensor: StoredTensor, std: float) -> StoredTensor:
    return tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)


def _xavier_std(tensor: StoredTensor, gain: float) -> float:
    return gain * math.sqrt(2 / (_fan(tensor, "fan_in") + _fan(tensor, "fan_out")))


def xavier_uniform_(tensor: StoredTensor, gain: float = 1) -> StoredTensor:
    return _uniform_with_std(tensor, _xavier_std(tensor, gain))


def xavier_normal_(tensor: StoredTensor, gain: float = 1) -> StoredTensor:
    return tensor.normal_(0, _xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: StoredTensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> StoredTensor:
    return _uniform_with_std(tensor, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)))


def kaiming_normal_(
    tensor: StoredTensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> StoredTensor:
    return tensor.normal_(0, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)))
