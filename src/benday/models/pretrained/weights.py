"""A checkpoint's tensors, by the names that its class has for them today."""

import re
from collections.abc import Mapping

import numpy as np

from benday.base.errors import ModelError
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, Shape, is_float

#: What wrappers and old versions made of a name.
RESPELLINGS = {r"^(module\.|_orig_mod\.)+": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
SPREAD = 0.02


class Weights:
    def __init__(self, arrays: Mapping[str, Array], prefix: str, renamings: Mapping[str, str], seed: int | None):
        """With a seed, a head's weights may be missing, and are then drawn."""
        self._prefix = f"{prefix}."
        self._respellings = RESPELLINGS | {re.escape(new): old for old, new in renamings.items()}
        self._arrays = {self.key(name): array for name, array in arrays.items()}
        self._random = None if seed is None else np.random.default_rng(seed)
        self._used: set[str] = set()
        self.drawn: list[str] = []

    def key(self, name: str) -> str:
        """The same for a bare model's name and that of one with a head."""
        for pattern, replacement in self._respellings.items():
            name = re.sub(pattern, replacement, name)
        return name.removeprefix(self._prefix)

    def find(self, name: str) -> Array | None:
        self._used.add(key := self.key(name))
        return self._arrays.get(key)

    def has(self, name: str) -> bool:
        return self.key(name) in self._arrays

    def take(self, names: list[str], shape: Shape, is_of_head: bool) -> Array:
        """The first that is there of the names of one weight."""
        name, array = next(((each, self.find(each)) for each in names if self.has(each)), (names[0], None))
        if array is None and is_of_head and self._random is not None:
            self.drawn.append(name)
            first = self._random.normal(0, SPREAD, shape) if len(shape) > 1 else np.full(shape, name.endswith("weight"))
            return first.astype(FLOAT32)
        if array is None:
            remedy = "name the class that they are of in its architectures" if is_of_head else "download them again"
            raise ModelError(f"The weight {name!r} is missing. Check that config.json fits the weights, or {remedy}.")
        if not is_float(array.dtype):
            raise ModelError(f"The weight {name!r} is not float32, float16 or bfloat16. Use an unquantized checkpoint.")
        if array.shape != shape:
            raise ModelError(
                f"The weight {name!r} has the shape {list(array.shape)}, and config.json asks for {list(shape)}. "
                "Check that the two belong together."
            )
        return array if array.dtype in (FLOAT16, BFLOAT16) else array.astype(FLOAT32, copy=False)

    @property
    def unused(self) -> dict[str, Array]:
        return {key: array for key, array in self._arrays.items() if key not in self._used}
