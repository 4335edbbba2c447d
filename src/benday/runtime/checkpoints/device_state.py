"""An exported step's state, whose file has the bytes that a device holds. See docs/reference/stored-formats.md."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from benday.backends.cache import digest_of
from benday.backends.executable import Place
from benday.backends.store import StoreLayout
from benday.base.sizes import round_up
from benday.formats.safetensors import LENGTH_BYTES
from benday.ir.types import UINT8, Array, widened
from benday.training.step_spec import StateKey

FORMAT = "benday.state"
VERSION = 2
ALIGNMENT = 64  # of the slots' start, for any target
COMPACT = (",", ":")


@dataclass(frozen=True)
class DeviceState:
    """The layout and the metadata of an exported step's state."""

    layout: StoreLayout
    #: What it belongs to, in a checkpoint's terms.
    metadata: Mapping[str, str]

    @cached_property
    def _description(self) -> dict[str, str]:
        places = self.layout.state_tensors.items()
        state_tensors = {
            "/".join(key): [offset, dtype.name, shape, strides] for key, (offset, dtype, shape, strides) in places
        }
        return {**self.metadata, "slots": json.dumps(state_tensors, separators=COMPACT)}

    @cached_property
    def _identity(self) -> str:
        return digest_of(json.dumps(self._description))

    @cached_property
    def header(self) -> bytes:
        """That of a safetensors file with one tensor of bytes."""
        size, own = self.layout.state_bytes, {"format": FORMAT, "version": str(VERSION), "identity": self._identity}
        tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
        text = json.dumps({"__metadata__": own | self._description, "state": tensor}, separators=COMPACT).encode()
        text = text.ljust(round_up(LENGTH_BYTES + len(text), ALIGNMENT) - LENGTH_BYTES)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    @property
    def signature(self) -> bytes:
        """The first bytes, by which a library knows a state for its own."""
        return self.header[: self.header.index(identity := self._identity.encode()) + len(identity)]

    @property
    def size(self) -> int:
        return len(self.header) + self.layout.state_bytes

    def write(self, path: Path, array_of: Callable[[StateKey], Array]) -> None:
        with path.open("wb") as file:
            file.write(self.header)
            for key, place in self.layout.state_tensors.items():
                place.view(block := np.zeros(place.size, UINT8), place.offset)[...] = array_of(key)
                file.seek(len(self.header) + place.offset)
                file.write(block.data)
            file.truncate(self.size)


def tensors_in(block: Array, metadata: Mapping[str, str]) -> dict[str, Array]:
    """As a checkpoint has them. The file says where each lies, so no release's own layout matters."""
    tensors = {}
    for name, (offset, dtype, shape, strides) in json.loads(metadata["slots"]).items():
        place = Place(offset, np.dtype(dtype), tuple(shape), tuple(strides))
        if place.dtype.hasobject:
            raise ValueError(f"{name!r} is not numbers")
        tensors[name] = place.view(block).astype(widened(place.dtype), copy=False)
    return tensors
