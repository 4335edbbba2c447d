"""Making and joining tensors. PyTorch has these functions in `torch` itself."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from benday.base.errors import InputError
from benday.ir.types import FLOAT32, require
from benday.nn.context import calling_line, current_trace
from benday.nn.operations.elementwise import Arange
from benday.nn.operations.shapes import Concat, Pad
from benday.nn.operations.sizes import Size, as_size, concrete, larger
from benday.nn.parameter import next_random_state
from benday.nn.tensor import Operand, Tensor, apply, as_tensor, promoted, sizes_in
from benday.nn.value import checking

Sizes = Size | Sequence[Size]


def tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Return a constant. Here and below, `device` is for `x.device`: where a model runs is chosen by its trainer."""
    return as_tensor(data, dtype).to(device)


def full(
    size: Sequence[Size], fill_value: Operand, dtype: DTypeLike | None = None, device: str | None = None
) -> Tensor:
    return tensor(fill_value, dtype, device).expand(size)


def zeros(*size: Sizes, dtype: DTypeLike = FLOAT32, device: str | None = None) -> Tensor:
    return full(sizes_in(size), 0.0, dtype, device)


def ones(*size: Sizes, dtype: DTypeLike = FLOAT32, device: str | None = None) -> Tensor:
    return full(sizes_in(size), 1.0, dtype, device)


def full_like(input: Tensor, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    return full(input.shape, fill_value, input.dtype if dtype is None else dtype)


def zeros_like(input: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(input, 0, dtype)


def ones_like(input: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    return full_like(input, 1, dtype)


def randn(*size: Sizes) -> Tensor:
    """Return normally distributed values to start a parameter from."""
    if current_trace.get():
        raise InputError(f"{calling_line()}: randn would give the same numbers in each step. Use it in __init__ only.")
    return as_tensor(np.random.default_rng(next_random_state()).standard_normal(concrete(sizes_in(size))))


def arange(
    start: Size | float,
    end: Size | float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    if end is None:
        start, end = 0, start
    with checking("arange"):
        require(step != 0, "its step is zero")
        if isinstance(start, float) or isinstance(end, float) or isinstance(step, float):
            count: Size = max(math.ceil((float(end) - float(start)) / step), 0)
        else:
            distance = as_size(end) - as_size(start) if step > 0 else as_size(start) - as_size(end)
            count = larger((distance + abs(step) - 1) // abs(step), 0)
    values = apply(Arange(count))
    if isinstance(end, float):
        values = values.float()
    counts_from_zero = isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1)
    if not counts_from_zero:
        values = values * step + start
    return tensor(values, dtype, device)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    with checking("cat"):
        require(len(tensors), "it needs at least one tensor")
    parts = promoted(*tensors)
    return apply(Concat(parts[0].axis(dim)), *parts) if len(parts) > 1 else parts[0]


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat([as_tensor(part).unsqueeze(dim) for part in tensors], dim)


def pad(input: Tensor, pad: Sequence[Size], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad the last axis by `pad[0]` before and `pad[1]` after, the axis before it by the next two, and so on."""
    with checking("pad", input):
        require(len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim, "it needs two widths for each axis that is padded")
        require(mode in ("constant", "reflect", "replicate", "circular"), f"there is no mode {mode!r}")
        require(mode == "constant" or not value, f"the mode {mode!r} takes no value")
        widths = [*map(as_size, pad), *[0] * (2 * input.ndim - len(pad))]
    before, after = tuple(widths[::2][::-1]), tuple(widths[1::2][::-1])
    if mode == "constant":
        return apply(Pad(before, after, value or 0), input)
    for axis in range(input.ndim - len(pad) // 2, input.ndim):
        size = input.shape[axis]
        positions = arange(-before[axis], size + after[axis])
        if mode == "reflect":
            positions = (size - 1) - abs((size - 1) - abs(positions))
        elif mode == "replicate":
            positions = positions.clamp(0, size - 1)
        else:
            positions = positions % size
        input = input.index_select(axis, positions)
    return input


def one_hot(tensor: Tensor, num_classes: int) -> Tensor:
    classes = arange(num_classes)
    return (classes[tensor].unsqueeze(-1) == classes).long()  # the lookup refuses a class that is out of range
