"""A checkpoint's tensors, by the names that its class has for them today."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from benday.base.errors import ModelError
from benday.ir.encodings import EncodedMatrix
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, Shape, is_float
from benday.models.adapters import Quantized

#: What wrappers, multimodal models and old versions made of a name.
RESPELLINGS = {
    r"^(module\.|_orig_mod\.)+": "",
    r"^(model\.)?language_model\.": "",
    r"^model\.text_model\.": "",
    r"vision_tower\.vision_model\.": "vision_tower.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}
INITIAL_STD = 0.02


def plain_name(name: str, prefix: str = "model", respellings: Mapping[str, str] = RESPELLINGS) -> str:
    """Return a weight's name without what the class around it, or the file, has added."""
    for pattern, replacement in respellings.items():
        name = re.sub(pattern, replacement, name)
    return name.removeprefix(f"{prefix}.")


class Weights:
    """A pretrained model's arrays, found by name whichever prefix or old spelling they were saved with."""

    def __init__(
        self,
        arrays: Mapping[str, Array | EncodedMatrix],
        quantized: Mapping[str, Quantized],
        prefix: str,
        renamings: Mapping[str, str],
        seed: int | None = None,
    ) -> None:
        """With a seed, a head's weights may be missing, and are then newly initialized."""
        self._prefix = prefix
        self._respellings = RESPELLINGS | {re.escape(new): old for old, new in renamings.items()}
        self._arrays = {self.key(name): array for name, array in arrays.items()}
        self._quantized = {self.key(name): weight for name, weight in quantized.items()}
        self._random = None if seed is None else np.random.default_rng(seed)
        self._used: set[str] = set()
        self.newly_initialized: list[str] = []

    def __len__(self) -> int:
        return len(self._arrays) + len(self._quantized)

    def key(self, name: str) -> str:
        """Return a spelling that is the same for a base model's name and for that of one with a head."""
        return plain_name(name, self._prefix, self._respellings)

    def has(self, name: str) -> bool:
        return self.key(name) in self._arrays or self.key(name) in self._quantized

    def find(self, name: str) -> Array | None:
        """Return a tensor if the checkpoint has it, decoded if it is quantized."""
        self._used.add(key := self.key(name))
        weight = self._quantized[key] if key in self._quantized else self._arrays.get(key)
        return weight.decoded() if isinstance(weight, Quantized | EncodedMatrix) else weight

    def find_encoded(self, name: str) -> EncodedMatrix | None:
        """Return a tensor as it is stored, if the checkpoint has it in GGUF's blocks."""
        weight = self._arrays.get(key := self.key(name))
        if not isinstance(weight, EncodedMatrix):
            return None
        self._used.add(key)
        return weight

    def find_quantized(self, name: str) -> Quantized | None:
        return self._quantized.get(self.key(name))

    def take(self, names: Sequence[str], shape: Shape, is_of_head: bool) -> Array:
        """Return the first that is there of the names of one weight."""
        name = next(filter(self.has, names), names[0])
        array = self.find(name)
        if array is None and is_of_head and self._random is not None:
            self.newly_initialized.append(name)
            if len(shape) > 1:
                return self._random.normal(0, INITIAL_STD, shape).astype(FLOAT32)
            return np.full(shape, 1 if name.endswith("weight") else 0, FLOAT32)
        if array is None:
            remedy = "name the class that they are of in its architectures" if is_of_head else "download them again"
            raise ModelError(f"The weight {name!r} is missing. Check that config.json fits the weights, or {remedy}.")
        if not is_float(array.dtype):
            raise ModelError(f"The weight {name!r} is not float32, float16 or bfloat16. Use an unquantized model.")
        require_shape(name, array.shape, shape)
        return array if array.dtype in (FLOAT16, BFLOAT16) else array.astype(FLOAT32, copy=False)

    @property
    def unused(self) -> dict[str, Array | EncodedMatrix]:
        return {key: array for key, array in self._arrays.items() if key not in self._used}


def require_shape(name: str, shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ModelError(
            f"The weight {name!r} has the shape {list(shape)}, and config.json asks for {list(expected)}. "
            "Check that the two belong together."
        )
