"""A checkpoint's config.json, over an architecture's defaults."""

import json
import math
from collections.abc import Mapping
from typing import Any

from benday.base.errors import ModelError


def _is_like(value: object, default: object) -> bool:
    if isinstance(value, list) and isinstance(default, int | list):  # a size may be a pair, and a token several
        return all(isinstance(item, int) for item in value)
    if isinstance(default, bool):
        return value in (True, False)
    if isinstance(default, float):
        return isinstance(value, int | float) and 0 <= value < math.inf
    return value is None or default is None or isinstance(value, type(default))


class Config:
    """A config.json with its architecture's defaults. It refuses values that are malformed or not implemented."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any], tensor_count: int = 0) -> None:
        """`tensor_count` is that of the checkpoint, which cannot have more layers than that."""
        self._tensor_count = tensor_count
        self._values = {**defaults, **given}
        for key, default in defaults.items():
            is_negative = isinstance(self[key], int) and self[key] < 0 and not key.endswith("token_id")
            if is_negative or (self[key] is not None and not _is_like(self[key], default)):
                raise ModelError(f"config.json has {self._shown(key)}, which is not like {default!r}. Fix it.")

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def get(self, key: str, otherwise: Any = None) -> Any:
        """Return a setting, or `otherwise` if it is missing or null."""
        return otherwise if self._values.get(key) is None else self._values[key]

    def part(self, key: str, defaults: Mapping[str, Any]) -> "Config":
        """Return a config inside this one, such as `vision_config`."""
        if not isinstance(given := self.get(key, {}), dict):
            raise ModelError(f"config.json has a {key} that is no object. Fix it.")
        return Config(given | self.get(f"{key}_dict", {}), defaults, self._tensor_count)  # older files have both

    def layers(self, count: int) -> range:
        """Return the numbers of so many layers. An absurd count is cut short, and then fails at a missing weight."""
        return range(min(count, self._tensor_count + 1))

    def _shown(self, key: str) -> str:
        return f"{key} = {json.dumps(self._values.get(key))[:100]}"

    def refusal(self, key: str) -> ModelError:
        return unimplemented(f"config.json has {self._shown(key)}")

    def require(self, key: str, *implemented: object) -> None:
        """If it is given at all."""
        if self.get(key) is not None and self[key] not in implemented:
            raise self.refusal(key)

    def head_size(self, width: str, heads: str) -> int:
        if not heads.startswith("decoder"):  # transformers takes it for another name of that
            self.require("num_attention_heads", self[heads])
        if self[heads] < 1 or self[width] % self[heads]:
            raise ModelError(f"config.json has {self._shown(heads)}, which does not divide its {width}. Fix it.")
        return int(self[width] // self[heads])


def unimplemented(subject: str) -> ModelError:
    return ModelError(
        f"{subject}, which Benday does not implement. Export the model to ONNX with its own library and give that file."
    )
