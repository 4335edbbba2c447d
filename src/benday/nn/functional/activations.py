"""Activations and dropout. After `inplace=True`, only the result may be used, and no longer the input."""

from benday.ir.types import require
from benday.nn.operations.elementwise import Dropout, Elementwise, Gelu
from benday.nn.tensor import Tensor, apply, overwrite, where
from benday.nn.value import checking


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return overwrite(input, input.relu(), inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    return overwrite(input, where(input <= min_val, min_val, where(input >= max_val, max_val, input)), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return overwrite(input, where(input > 0, input, input * negative_slope), inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    is_positive = input > 0
    return overwrite(input, where(is_positive, input, input.masked_fill(is_positive, 0).expm1() * alpha), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return apply(Gelu(approximate), input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return overwrite(input, apply(Elementwise("Silu"), input), inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    is_linear = input * beta > threshold
    return where(is_linear, input, (input * beta).masked_fill(is_linear, 0).exp().log1p() / beta)


def logsigmoid(input: Tensor) -> Tensor:
    return -softplus(-input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return overwrite(input, input * softplus(input).tanh(), inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return overwrite(input, relu6(input + 3) / 6, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return overwrite(input, input * hardsigmoid(input), inplace)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    half = input.size(dim) // 2
    values, gates = input.split([half, half], dim)
    return values * gates.sigmoid()


def softmax(input: Tensor, dim: int) -> Tensor:
    return input.softmax(dim)


def log_softmax(input: Tensor, dim: int) -> Tensor:
    return input.log_softmax(dim)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    with checking("dropout", input):
        require(0 <= p < 1, f"its probability is {p}, and must be from 0 up to 1")
    if not p:
        return input
    return overwrite(input, apply(Dropout(float(p) if training else 0), input), inplace and training)
