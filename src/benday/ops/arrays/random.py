"""Counter-based randomness: an element's draw is a function of its position and a key, so nothing is stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benday.ir.definition import DEFINITIONS, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import FLOAT32, INT32, UINT32, UINT64, Array, Shape
from benday.ops.arrays.elementwise import Elementwise
from benday.ops.compose import cast, iota, sum_to, where, widen


def _random_bits(index: Array, low_key: Array, high_key: Array) -> Any:
    def scramble(x: Any) -> Any:
        x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
        x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
        return x ^ (x >> 16)

    return scramble(scramble(index + low_key) ^ high_key)


DEFINITIONS["RandomBits"] = Elementwise(
    _random_bits, None, integer_c="random_bits({0}, {1}, {2})", cost=12, arity=3, domain=None
)


def _halves(key: Tensor) -> tuple[Tensor, Tensor]:
    return cast(key, UINT32), cast(key / 2**32, UINT32)


def derive_key(key: Tensor, stream: Tensor) -> Tensor:
    """Return an unrelated key for each `stream`. Keys are uint64 scalars."""
    low, high = _halves(key)
    number = cast(stream, UINT32)
    first, second = number.apply("RandomBits", low, high), number.apply("RandomBits", high, low + 1)
    return cast(first, UINT64) * 2**32 + cast(second, UINT64)


def uniform(key: Tensor, shape: Shape) -> Tensor:
    """Return uniform random float32 multiples of 2^-24, from zero up to but not including one."""
    return _uniform_at(key, iota(key.graph, shape, dtype=UINT32))


def _uniform_at(key: Tensor, counters: Tensor) -> Tensor:
    bits = counters.apply("RandomBits", *_halves(key))
    # Beside 16-bit stores, gcc would leave a loop with a division unvectorized.
    return cast(cast(bits.apply("ShiftRight", 8), INT32), FLOAT32) * 2.0**-24


def keep_mask(key: Tensor, ratio: Tensor, shape: Shape) -> Tensor:
    return uniform(key, shape).apply("GreaterOrEqual", cast(ratio, FLOAT32))


def dropout_at(x: Tensor, ratio: Tensor, key: Tensor, counters: Tensor) -> Tensor:
    """Apply dropout to elements that were picked from a larger tensor, in which `counters` are their flat indices."""
    wide, kept = widen(x), _uniform_at(key, cast(counters, UINT32)).apply("GreaterOrEqual", cast(ratio, FLOAT32))
    return cast(where(kept, wide * (1 / (1 - cast(ratio, wide.dtype))), 0), x.dtype)


@register
class Dropout(Definition):
    """Dropout, with the operands (x, ratio, key). Its gradient draws the same mask."""

    magnitude = "following"
    overwritable = (0,)

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        g, ratio = backward.gradient, op.inputs[1]
        by_ratio = cast(sum_to(g * op.output, ratio.shape), ratio.dtype) / (1 - ratio) if backward.wanted[1] else None
        return [g.apply("Dropout", *op.inputs[1:]), by_ratio]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, ratio, key = op.inputs
        return [dropout_at(x, ratio, key, iota(op.graph, x.shape, dtype=UINT32))]
