"""Quantizers for GGUF's Q4_K and Q6_K, which the `gguf` package can only read.

Both cut a row into blocks of 256 weights, and a block into groups. Each group has a scale, which is stored as a small
integer times the block's float16 unit. A group's scale is found by trying several grids and fitting each by weighted
least squares. A large weight counts for more in that error, since it changes a layer's output most.

In the arrays here a group is a column, so that NumPy works along contiguous rows.
"""

from itertools import cycle

import numpy as np

from benday.ir.types import FLOAT16, FLOAT32, UINT8, Array

BLOCK = 256
#: How many steps of the grid a group's range may cover. Beyond the last code, the outermost weights are clipped.
Q4_SPANS = (14.2, 14.4, 14.6, 14.8, 15.0, 15.2, 15.35, 15.5, 15.7)
Q6_SPANS = (29.0, 29.6, 30.2, 30.8, 31.4, 32.0, 32.5)
#: How far off its centre the range lies on the grid, for one span after another.
Q4_SHIFTS = (-0.3, 0.0, 0.3)


def _column_sums(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _ratio(numerator: Array | float, denominator: Array) -> Array:
    """Divide, with zero where the denominator is zero or too small to divide by."""
    is_usable = np.abs(denominator) > 1e-30
    return np.asarray(np.where(is_usable, numerator, 0) / np.where(is_usable, denominator, 1), FLOAT32)


def _rounded(steps: Array, lowest: int, highest: int) -> Array:
    """Round and clip a temporary array in place."""
    np.rint(steps, out=steps)
    return np.clip(steps, lowest, highest, out=steps)


def _importance(groups: Array) -> Array:
    """Return how much each weight's squared error counts."""
    return np.asarray(np.abs(groups) + np.sqrt(_column_sums(groups, groups) / len(groups)))


def _fit_with_offset(groups: Array) -> tuple[Array, Array]:
    """Return each group's scale and offset, such that a weight is near `scale * code - offset` for a code of 4 bits."""
    importance = _importance(groups)
    total, weighted_sum = importance.sum(0), _column_sums(importance, groups)
    lowest = np.minimum(groups.min(0), 0)  # the format has no negative offset
    shares = (groups - lowest) * _ratio(1, groups.max(0) - lowest)
    best_scale, best_offset, best_gain = (np.zeros_like(total) for _ in range(3))

    def try_codes(steps: Array) -> None:
        codes = _rounded(steps, 0, 15)
        weighted_codes = importance * codes
        code_sum, code_squares = weighted_codes.sum(0), _column_sums(weighted_codes, codes)
        products = _column_sums(weighted_codes, groups)
        offset = _ratio(code_sum * products - code_squares * weighted_sum, total * code_squares - code_sum**2)
        offset = np.maximum(np.where(code_squares > 0, offset, -lowest), 0)
        scale = _ratio(products + offset * code_sum, code_squares)
        gain = scale * products - offset * weighted_sum  # by how much this fit lowers the squared error
        is_better = gain > best_gain
        for best, found in ((best_scale, scale), (best_offset, offset), (best_gain, gain)):
            np.copyto(best, found, where=is_better)

    for span, shift in zip(Q4_SPANS, cycle(Q4_SHIFTS)):
        try_codes(shares * span + ((15 - span) / 2 + shift))
    try_codes((groups + best_offset) * _ratio(1, best_scale))  # the best fit may have moved a weight's nearest code
    return best_scale, best_offset


def _fit_symmetric(groups: Array) -> Array:
    """Return each group's scale, such that a weight is near `scale * code` for a code from -32 to 31."""
    importance = _importance(groups)
    highest, lowest = groups.max(0), groups.min(0)
    shares = groups * _ratio(-1, np.where(highest > -lowest, highest, lowest))  # the largest gets the longer side
    best_scale, best_gain = np.zeros_like(highest), np.zeros_like(highest)
    for span in Q6_SPANS:
        codes = _rounded(shares * span, -32, 31)
        weighted_codes = importance * codes
        products = _column_sums(weighted_codes, groups)
        scale = _ratio(products, _column_sums(weighted_codes, codes))
        is_better = scale * products > best_gain
        np.copyto(best_gain, scale * products, where=is_better)
        np.copyto(best_scale, scale, where=is_better)
    return np.asarray(best_scale)


def _in_units(values: Array, groups_per_block: int, lowest: int, highest: int) -> tuple[Array, Array, Array]:
    """Return each block's float16 unit, each group's value as a whole number of those, and what that comes to."""
    values = values.reshape(-1, groups_per_block)
    largest = np.take_along_axis(values, np.abs(values).argmax(1, keepdims=True), 1)
    units = (largest / (lowest or highest)).astype(FLOAT16)
    counts = _rounded(_ratio(values, units.astype(FLOAT32)), lowest, highest)
    return units, counts, (counts * units).reshape(-1)


def quantize_q4_k(rows: Array) -> Array:
    """Return 144 bytes for each block: two units, eight 6-bit scales and offsets, and 256 codes of 4 bits."""
    groups = np.ascontiguousarray(rows.reshape(-1, 32).T, FLOAT32)
    fitted_scales, offsets = _fit_with_offset(groups)
    scale_units, scale_counts, scales = _in_units(fitted_scales, 8, 0, 63)
    offsets = np.maximum(offsets + (scales - fitted_scales) * 7.5, 0)  # so that the middle of the grid stays in place
    offset_units, offset_counts, offsets = _in_units(offsets, 8, 0, 63)
    codes = _rounded((groups + offsets) * _ratio(1, scales), 0, 15).astype(UINT8)

    # The first four groups' counts have a byte each. The others' low halves share four more bytes, and their two top
    # bits fill the first eight.
    counts = np.stack([scale_counts, offset_counts], 1).astype(UINT8)
    first, last = counts[..., :4], counts[..., 4:]
    leading_bytes = (first | (last >> 4 << 6)).reshape(-1, 8)
    shared_bytes = (last[:, 0] & 15) | (last[:, 1] << 4)
    paired_codes = (codes[:, 0::2] | (codes[:, 1::2] << 4)).T.reshape(-1, BLOCK // 2)  # two groups share 32 bytes
    parts = [scale_units.view(UINT8), offset_units.view(UINT8), leading_bytes, shared_bytes, paired_codes]
    return np.concatenate(parts, 1).reshape(len(rows), -1)


def quantize_q6_k(rows: Array) -> Array:
    """Return 210 bytes for each block: the codes' low 4 bits, their high 2 bits, sixteen 8-bit scales and a unit."""
    groups = np.ascontiguousarray(rows.reshape(-1, 16).T, FLOAT32)
    units, counts, scales = _in_units(_fit_symmetric(groups), 16, -128, 127)
    codes = (_rounded(groups * _ratio(1, scales), -32, 31) + 32).astype(UINT8)

    quarters = codes.T.reshape(-1, 4, 32)  # each half of a block is packed by itself
    low, high = quarters & 15, quarters >> 4
    low_bytes = (low[:, :2] | (low[:, 2:] << 4)).reshape(-1, BLOCK // 2)
    high_bytes = (high[:, 0] | (high[:, 1] << 2) | (high[:, 2] << 4) | (high[:, 3] << 6)).reshape(-1, BLOCK // 4)
    parts = [low_bytes, high_bytes, counts.astype(np.int8).view(UINT8), units.view(UINT8)]
    return np.concatenate(parts, 1).reshape(len(rows), -1)
