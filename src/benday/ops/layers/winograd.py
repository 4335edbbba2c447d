"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3): 36 multiplications for a tile of 16 outputs, not 144.

A tile and a filter are polynomials. Their values at six points multiply pairwise, which over all channels is 36 matrix
products, and the outputs are interpolated from the results. Interpolation multiplies rounding errors by about ten, so
those products cannot be bfloat16. With `may_round` they can be int16, whose error is a tenth of that.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from benday.base.sizes import ceil_divide
from benday.ir.access import Access
from benday.ir.definition import Attributes, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Node, WinogradTransform
from benday.ir.types import Array, Type
from benday.ops.base import Primitive
from benday.ops.compose import flip, reshape, take, transpose
from benday.ops.layers.windows import Sliding, channels_last

TILE, TAPS = 4, 3
#: The sixth point is infinity. These are exact in binary, and round less than the usual 0, 1, -1, 2, -2.
POINTS = (0, 0.625, -0.625, 1.5, -1.5)

BATCH, INPUTS, OUTPUTS, ROWS, COLUMNS, POINT, OTHER_POINT = range(7)
FILTERS = (OUTPUTS, INPUTS, POINT, OTHER_POINT)
OF_INPUTS, OF_OUTPUTS = ((BATCH, channels, ROWS, COLUMNS, POINT, OTHER_POINT) for channels in (INPUTS, OUTPUTS))


def _powers(count: int) -> Array:
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


_OTHERS = [[other for other in POINTS if other != point] for point in POINTS]
_SPREADS = [math.prod(point - other for other in others) for point, others in zip(POINTS, _OTHERS, strict=True)]
FROM_INPUT = np.vstack([*(np.append(polyfromroots(others), 0) for others in _OTHERS), polyfromroots(POINTS)])
FROM_FILTER = _powers(TAPS) / np.array([*_SPREADS, 1])[:, None]
FROM_OUTPUT = _powers(TILE)


@register
class TileTransform(Primitive):
    """Computes `matrix @ x @ matrix.T` over the last two axes, laid out in `order`. Only decompositions make it."""

    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((*inputs[0].shape[:-2], *[len(attributes["matrix"])] * 2), inputs[0].dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [op.attributes["matrix"] @ arrays[0] @ op.attributes["matrix"].T]

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return list(op.attributes["order"])

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [WinogradTransform(op, list(reads), list(writes), tuple(map(tuple, op.attributes["matrix"].tolist())))]


def tile_counts(sliding: Sliding) -> tuple[int, ...]:
    return tuple(ceil_divide(extent, TILE) for extent in sliding.positions)


def _at_points(x: Tensor, matrix: Array, sliding: Sliding, before: tuple[int, ...]) -> Tensor:
    """Tile and transform [batch, channels, *space] into [batch, channels, *tiles, 6, 6]."""
    tiling = Sliding(x.shape[2:], tile_counts(sliding), (matrix.shape[1],) * 2, (TILE, TILE), (1, 1), before)
    return tiling.windows(x, arranged=channels_last).apply("TileTransform", matrix=matrix, order=(4, 5, 0, 2, 3, 1))


def _product(
    labels: tuple[Sequence[int], Sequence[int], Sequence[int]], left: Tensor, right: Tensor, may_round: bool
) -> Tensor:
    """Emit an einsum whose result lies in memory with the points outermost and the output channels innermost."""
    stored = [POINT, OTHER_POINT, *(label for label in labels[2][:-2] if label != OUTPUTS), OUTPUTS]
    equation = tuple(labels[0]), tuple(labels[1]), tuple(stored)
    product = left.apply("Einsum", right, labels=equation, rounds_to="int16" if may_round else None)
    return transpose(product, map(stored.index, labels[2]))


def convolve(x: Tensor, weights: Tensor, sliding: Sliding, may_round: bool) -> Tensor:
    filters = weights.apply("TileTransform", matrix=FROM_FILTER, order=(2, 3, 1, 0))
    return _convolve(x, filters, sliding, may_round)


def convolve_transposed(y: Tensor, weights: Tensor, sliding: Sliding, may_round: bool) -> Tensor:
    filters = flip(weights, [2, 3]).apply("TileTransform", matrix=FROM_FILTER, order=(2, 3, 1, 0))
    before = tuple(TAPS - 1 - padding for padding in sliding.before)
    reverse = Sliding(sliding.positions, sliding.space, sliding.kernel, sliding.strides, sliding.dilations, before)
    return _convolve(y, transpose(filters, (1, 0, 2, 3)), reverse, may_round)


def _convolve(x: Tensor, filters: Tensor, sliding: Sliding, may_round: bool) -> Tensor:
    products = _product(
        (OF_INPUTS, FILTERS, OF_OUTPUTS), _at_points(x, FROM_INPUT, sliding, sliding.before), filters, may_round
    )
    tiles = products.apply("TileTransform", matrix=FROM_OUTPUT.T, order=(0, 2, 4, 3, 5, 1))
    whole = reshape(transpose(tiles, (0, 1, 2, 4, 3, 5)), (*tiles.shape[:2], *(TILE * n for n in tiles.shape[2:4])))
    return take(whole, dict(enumerate(map(range, sliding.positions), 2)))


def weights_gradient(x: Tensor, g: Tensor, sliding: Sliding, may_round: bool) -> Tensor:
    operands = _at_points(x, FROM_INPUT, sliding, sliding.before), _at_points(g, FROM_OUTPUT, sliding, (0, 0))
    products = _product((OF_INPUTS, OF_OUTPUTS, FILTERS), *operands, may_round)
    return products.apply("TileTransform", matrix=FROM_FILTER.T, order=(2, 3, 1, 0))
