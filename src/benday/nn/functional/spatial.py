"""Convolution, pooling and resizing. Each takes [batch, channels, *space], or one example with no batch axis."""

from collections.abc import Callable, Sequence
from functools import partial

from benday.ir.types import require
from benday.nn.functional.tensors import cat
from benday.nn.operations.operation import Operation
from benday.nn.operations.sizes import Size, as_size, is_same
from benday.nn.operations.spatial import AvgPool, Conv, Interpolate, MaxPool, Windows
from benday.nn.tensor import Tensor, apply
from benday.nn.value import checking

#: One number for all spatial axes, or one for each.
PerAxis = int | Sequence[int]
OutputSize = int | Sequence[int | None]
INTERPOLATION_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "bicubic": "cubic"}


def per_axis(value: PerAxis, rank: int) -> tuple[int, ...]:
    with checking("a convolution or pool"):
        values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
        require(len(values) == rank, f"{value} must be one number, or one for each of {rank} axes")
        return tuple(int(as_size(number)) for number in values)


def _apply_to_batch(operation: Operation, rank: int, input: Tensor, *others: Tensor) -> Tensor:
    if input.ndim == rank + 1:
        return apply(operation, input.unsqueeze(0), *others).squeeze(0)
    return apply(operation, input, *others)


def _conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    kernel = per_axis([int(size) for size in weight.shape[2:]], rank)
    strides, dilations = per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        with checking("conv", input, weight):
            require(padding in ("same", "valid"), f"padding is {padding!r}, not 'same', 'valid' or numbers")
            require(padding == "valid" or max(strides) == 1, "padding='same' needs a stride of 1")
        totals = [(size - 1) * step if padding == "same" else 0 for size, step in zip(kernel, dilations, strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    else:
        before = after = per_axis(padding, rank)
    weights = [weight] if bias is None else [weight, bias]
    return _apply_to_batch(Conv(Windows(kernel, strides, dilations, before, after), groups), rank, input, *weights)


def _pool_windows(
    rank: int, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis, ceil_mode: bool
) -> Windows:
    kernel, widths = per_axis(kernel_size, rank), per_axis(padding, rank)
    with checking("a pool"):
        is_narrow = all(2 * width <= size for width, size in zip(widths, kernel, strict=True))
        require(is_narrow, "its padding may be at most half of its kernel")
    return Windows(kernel, per_axis(stride or kernel, rank), per_axis(dilation, rank), widths, widths, ceil_mode)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _apply_to_batch(MaxPool(_pool_windows(rank, kernel_size, stride, padding, dilation, ceil_mode)), rank, input)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    windows = _pool_windows(rank, kernel_size, stride, padding, 1, ceil_mode)
    return _apply_to_batch(AvgPool(windows, count_include_pad), rank, input)


def _adaptive_pool(
    reduce: Callable[[Tensor, int], Tensor], rank: int, input: Tensor, output_size: OutputSize
) -> Tensor:
    """Reduce the last axis, then the one before it, so that of equal maxima the first in memory gets the gradient."""
    counts = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    with checking("an adaptive pool", input):
        require(len(counts) == rank and input.ndim - rank in (1, 2), f"it needs {rank} spatial axes and their sizes")
    for axis, count in reversed(list(enumerate(counts, input.ndim - rank))):
        size = input.shape[axis]
        if count is None:
            continue
        if is_same(size % count, 0):
            input = reduce(input.unflatten(axis, (count, size // count)), axis + 1)
            continue
        bounds = [(number * size // count, ((number + 1) * size + count - 1) // count) for number in range(count)]
        windows = [input.narrow(axis, start, end - start) for start, end in bounds]
        input = cat([reduce(window, axis).unsqueeze(axis) for window in windows], axis)
    return input


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    if output_size in (1, (1,) * rank, [1] * rank) and input.ndim > rank:
        return input.mean(range(-rank, 0), keepdim=True)
    return _adaptive_pool(Tensor.mean, rank, input, output_size)


def _adaptive_max_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    return _adaptive_pool(lambda x, axis: x.max(axis).values, rank, input, output_size)


conv1d, conv2d = partial(_conv, 1), partial(_conv, 2)
max_pool1d, max_pool2d = partial(_max_pool, 1), partial(_max_pool, 2)
avg_pool1d, avg_pool2d = partial(_avg_pool, 1), partial(_avg_pool, 2)
adaptive_avg_pool1d, adaptive_avg_pool2d = partial(_adaptive_avg_pool, 1), partial(_adaptive_avg_pool, 2)
adaptive_max_pool1d, adaptive_max_pool2d = partial(_adaptive_max_pool, 1), partial(_adaptive_max_pool, 2)


def interpolate(
    input: Tensor,
    size: Size | Sequence[Size] | None = None,
    scale_factor: float | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize the spatial axes to `size`, or by a whole `scale_factor`."""
    with checking("interpolate", input):
        require(mode in INTERPOLATION_MODES, f"its mode is {mode!r}, not one of {', '.join(INTERPOLATION_MODES)}")
        require(mode != "nearest" or align_corners is None, "align_corners is not for the mode 'nearest'")
        if size is not None:
            require(scale_factor is None, "give size or scale_factor, and not both")
            space = tuple(map(as_size, size if isinstance(size, Sequence) else [size] * (input.ndim - 2)))
        else:
            factor = scale_factor if isinstance(scale_factor, int | float) else 0
            require(factor >= 1 and factor == int(factor), "give size, or one whole number as scale_factor")
            space = tuple(old * int(factor) for old in input.shape[2:])
    return apply(Interpolate(space, INTERPOLATION_MODES[mode], bool(align_corners)), input)
