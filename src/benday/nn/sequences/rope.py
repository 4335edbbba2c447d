"""Rotary position embeddings (RoPE)."""

import numpy as np

from benday.ir.types import FLOAT32
from benday.nn.functional import cat
from benday.nn.tensor import Operand, Tensor


class Rotation:
    """Rotates each feature of a head's first half with its partner in the second, by an angle for each position."""

    def __init__(self, positions: Tensor, frequencies: Operand, amplitude: float = 1, unrotated: int = 0) -> None:
        """`frequencies` broadcasts against [batch, 1, 1, 1, features / 2].

        `positions` is [batch or 1, length, 1], or has a position for each frequency along its last axis.
        Each head has `unrotated` more features at its end, which stay as they are.
        """
        self._unrotated = unrotated
        angles = positions.float()[:, None, :, None] * frequencies
        self._cosines = angles.cos() * amplitude
        self._sines = angles.sin() * np.array([[-amplitude], [amplitude]], FLOAT32)

    def __call__(self, x: Tensor) -> Tensor:
        """Apply RoPE to [batch, heads, length, features]. Swapping the halves is a view, so this is one pass."""
        if not self._unrotated:
            return self._rotated(x)
        return cat([self._rotated(x[..., : -self._unrotated]), x[..., -self._unrotated :]], -1)

    def _rotated(self, x: Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        return (halves * self._cosines + halves.flip(-2) * self._sines).flatten(-2)


class NoRotation(Rotation):
    """For a layer that has no rotary positions."""

    def __init__(self) -> None:
        pass

    def __call__(self, x: Tensor) -> Tensor:
        return x
