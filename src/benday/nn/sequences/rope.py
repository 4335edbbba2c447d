"""Rotary position embeddings (RoPE)."""

import numpy as np

from benday.ir.types import FLOAT32
from benday.nn.tensor import Operand, Tensor


class Rotation:
    """Rotates each feature of a head's first half with its partner in the second, by an angle for each position."""

    def __init__(self, positions: Tensor, frequencies: Operand, amplitude: float = 1) -> None:
        """`positions` is [batch or 1, length], and `frequencies` broadcasts against [batch, 1, 1, 1, features / 2]."""
        angles = positions.float()[:, None, :, None, None] * frequencies
        self._cosines = angles.cos() * amplitude
        self._sines = angles.sin() * np.array([[-amplitude], [amplitude]], FLOAT32)

    def __call__(self, x: Tensor) -> Tensor:
        """Apply RoPE to [batch, heads, length, features]. Swapping the halves is a view, so this is one pass."""
        halves = x.unflatten(-1, (2, -1))
        return (halves * self._cosines + halves.flip(-2) * self._sines).flatten(-2)
