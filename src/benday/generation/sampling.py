"""How a token is chosen from its logits."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from benday.base.arguments import whole_number
from benday.base.errors import InputError
from benday.ir.types import Array


@dataclass(frozen=True)
class Sampling:
    """Temperature and top-p sampling, or greedy decoding at a temperature of 0."""

    temperature: float = 0  # greedy
    top_p: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, 0, 2**64 - 1)
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < np.inf:
            raise InputError(f"temperature is {self.temperature!r}. Give 0 for greedy text, or a positive number.")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p!r}. Give a number above 0 and at most 1.")
        if self.top_p < 1 and not self.temperature:
            raise InputError("top_p narrows sampling, and a temperature of 0 is greedy. Give a temperature too.")

    def random_for(self, row: int) -> np.random.Generator:
        """Return a prompt's own random generator, so that its draws do not depend on which prompts share a step."""
        return np.random.default_rng([self.seed, row])

    def choose(self, logits: Array, random: np.random.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        weights = np.subtract(logits, logits.max(), dtype=float)
        with np.errstate(over="ignore"):
            weights /= self.temperature
        np.exp(weights, out=weights)
        if self.top_p == 1:
            sums = np.cumsum(weights, out=weights)
            return int(np.searchsorted(sums, random.random() * sums[-1], side="right"))
        # Tokens below this bound cannot together fill the share that is left out, so they need no sorting.
        total = weights.sum()
        candidates = np.flatnonzero(weights >= min((1 - self.top_p) * total / len(weights), 1))
        order = candidates[np.argsort(-weights[candidates], kind="stable")]
        sums = np.cumsum(weights[order])
        kept = sums[min(np.searchsorted(sums, self.top_p * total), len(sums) - 1)]
        return int(order[np.searchsorted(sums, random.random() * kept, side="right")])
