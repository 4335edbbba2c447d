"""Which of a text model's inputs is which, and what each is given."""

import re
from collections.abc import Mapping

import numpy as np

from benday.base.errors import ModelError
from benday.ir.network import CACHE_SWITCH, Signature
from benday.ir.types import FLOAT32, INT64, Array

#: An input has the first role whose pattern its name matches.
ROLES = {
    "cache": r"^past(_key|_value|[._]?\d|$)|cache.*(key|value)",
    "switch": f"^{CACHE_SWITCH}$",
    "mask": r"mask",
    "positions": r"position",
    "types": r"type|segment",
}


def _role(name: str, signature: Signature) -> str | None:
    named = next((role for role, pattern in ROLES.items() if re.search(pattern, name, re.IGNORECASE)), None)
    takes_ids = signature.dtype is not None and signature.dtype.kind in "iu" and len(signature.shape or "??") == 2
    return named or ("ids" if takes_ids else None)


def is_cache(name: str) -> bool:
    return any(re.search(ROLES[role], name, re.IGNORECASE) for role in ("cache", "switch"))


def takes_text(inputs: Mapping[str, Signature]) -> bool:
    return any(_role(name, signature) == "ids" for name, signature in inputs.items())


class TextInputs:
    """Finds the role of each of a text model's inputs, and builds the arrays that it is fed."""

    def __init__(self, inputs: Mapping[str, Signature]) -> None:
        self._inputs, self._roles = inputs, {name: _role(name, signature) for name, signature in inputs.items()}
        if not takes_text(inputs):
            listed = ", ".join(f"{name} {signature}" for name, signature in inputs.items())
            raise ModelError(f"Text needs a model that takes token ids, and this takes {listed}.")
        self.ids = "input_ids" if "input_ids" in inputs else self.named("ids") or ""
        self.unknown = [name for name, role in self._roles.items() if role in (None, "ids") and name != self.ids]
        length = (inputs[self.ids].shape or (None, None))[1]
        self.fixed_length = length if isinstance(length, int) else None

    def named(self, role: str) -> str | None:
        return next((name for name, own in self._roles.items() if own == role), None)

    def inputs(self, ids: Array, mask: Array, types: Array) -> dict[str, Array]:
        # Positions count from the first token that is not padding.
        positions = np.maximum(np.arange(ids.shape[1]) - mask.argmax(1)[:, None], 0)
        values = {"mask": mask, "positions": positions, "types": types}
        fed = {self.ids: ids}
        for name, role in self._roles.items():
            if role in values:
                fed[name] = values[role].astype(self._inputs[name].dtype or INT64)
            elif role in ("cache", "switch"):
                fed[name] = np.zeros(self._empty_shape(name, len(ids)), self._inputs[name].dtype or FLOAT32)
        return fed

    def _empty_shape(self, name: str, rows: int) -> list[int]:
        """Return the shape of an empty KV cache.

        Its first dynamic axis is the batch, and its second the tokens so far.
        """
        shape, open_extents = self._inputs[name].shape or (), iter((rows, 0) if name != CACHE_SWITCH else (1,))
        if isinstance((self._inputs[self.ids].shape or (None,))[0], int):
            open_extents = iter((0,))
        extents = [extent if isinstance(extent, int) else next(open_extents, -1) for extent in shape]
        if -1 in extents or (name != CACHE_SWITCH and 0 not in extents):
            raise ModelError(
                f"The cache {name!r} is {self._inputs[name]}, so it cannot be fed empty. Export without it."
            )
        return extents
