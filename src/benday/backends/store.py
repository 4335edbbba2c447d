"""The one home of every weight, which all of a model's executables share.

What a step can change lies in one block, the state. A frozen weight stays on the host, where the model has it,
and a GPU takes copies of it. The optimizer's tensors may be offloaded to a file.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.device import Device
from benday.backends.executable import Place
from benday.backends.state_file import StateFile
from benday.base.errors import CorruptedStateError
from benday.base.mapped import detached, files_behind
from benday.base.sizes import round_up
from benday.ir.arrays import raw_bytes, read_only
from benday.ir.types import UINT8, Array, Type
from benday.training.step_spec import COUNTERS, StateKey, StepSpec


@dataclass(frozen=True)
class StoreLayout:
    """Where each weight and each tensor of optimizer state lies: in the state block, on its own, or in a file."""

    state_tensors: dict[StateKey, Place]  # in the state
    frozen: dict[str, Place]  # each in memory of its own
    state_bytes: int
    offloaded: dict[StateKey, Place]  # in a file
    mapped: frozenset[str]  # the frozen weights that are read in their files as they lie there

    @staticmethod
    def of(step_spec: StepSpec, alignment: int) -> StoreLayout:
        def order(name: str, type: Type) -> Sequence[int] | None:
            return step_spec.orders.get(name) if len(type.shape) > 1 else None  # a rank's shard of it is flat

        def end_to_end(keys: Iterable[StateKey]) -> tuple[dict[StateKey, Place], int]:
            places, end = {}, 0
            for key in keys:
                places[key] = Place.dense(step_spec.state[key], order(key[1], step_spec.state[key]), end)
                end += round_up(places[key].size, alignment)
            return places, end

        offloaded = end_to_end(step_spec.state_tensors if step_spec.offloads else ())[0]
        state_tensors, end = end_to_end(key for key in step_spec.state if key not in offloaded)
        types = {
            name: step_spec.frozen_type(name) for name in step_spec.weights if ("weight", name) not in state_tensors
        }
        frozen = {name: Place.dense(type, order(name, type)) for name, type in types.items()}
        as_they_lie = (name for name in step_spec.mapped if name in frozen and name not in step_spec.orders)
        mapped = frozenset(name for name in as_they_lie if not step_spec.is_sharded(("weight", name)))
        return StoreLayout(state_tensors, frozen, end, offloaded, mapped)

    @cached_property
    def mapped_bytes(self) -> int:
        return sum(self.frozen[name].size for name in self.mapped)

    @property
    def file_bytes(self) -> int:
        return max((place.span.stop for place in self.offloaded.values()), default=0)

    @cached_property
    def total_bytes(self) -> int:
        return self.state_bytes + sum(place.size for place in self.frozen.values())


class WeightStore:
    """Holds a model's weights and optimizer state on a device, where `layout` places them."""

    def __init__(
        self, device: Device, layout: StoreLayout, constants: Mapping[str, Array], offload: Path | None = None
    ) -> None:
        """Allocate the state, filled with zeros. Each frozen weight must be written before it is read."""
        self.device, self.layout, self.constants = device, layout, constants
        self.state = device.allocate(layout.state_bytes)
        self.file = StateFile(offload, layout.file_bytes) if offload else None
        #: The tensors that a failed step may have changed in part, each with the cause, until they are written again.
        self._corrupted: dict[StateKey, str] = {}
        self._borrowed: dict[str, Array] = {}
        #: Replaced whenever a weight moves, so that an executable can tell whether its addresses still hold.
        self.version = object()
        #: The files in which its constants and frozen weights lie. Whoever has read any checks them afterwards.
        self.files = files_behind(constants.values())
        #: Whether calls stream the frozen weights: on a CPU from those files, and to a GPU from the host.
        self.streams = False

    def borrow(self, name: str) -> Array:
        """Return the bytes of a frozen weight or a constant, which are read-only."""
        if name not in self._borrowed:
            self._borrowed[name] = _as_bytes(self.constants[name])
        return self._borrowed[name]

    def mark_corrupted(self, cause: CorruptedStateError) -> None:
        changing = (key for key in (*self.layout.state_tensors, *self.layout.offloaded) if key not in COUNTERS)
        self._corrupted = dict.fromkeys(changing, str(cause))

    def flush(self) -> None:
        try:
            if self.file:
                self.file.flush()
        except CorruptedStateError as cause:
            self.mark_corrupted(cause)
            raise

    def require_intact(self, key: StateKey | None = None) -> None:
        """Raise if a failed update has corrupted the tensor `key`, or any tensor if there is no `key`."""
        if self._corrupted and (cause := self._corrupted.get(key or next(iter(self._corrupted)))):
            raise CorruptedStateError(
                f"An update failed half way, so this state is of no use. {cause} Restore a checkpoint."
            )

    def read(self, key: StateKey) -> Array:
        """Return a tensor as a read-only array in its own shape. Copy it to keep it."""
        self.require_intact(key)
        if self.file and (place := self.layout.offloaded.get(key)):
            self.file.read(place.offset, block := np.empty(place.size, UINT8))
            return read_only(place.view(block, place.offset))
        if place := self.layout.state_tensors.get(key):
            return self.device.read(self.state, place)
        return self.layout.frozen[key[1]].view(self._borrowed[key[1]])

    def write(self, key: StateKey, array: ArrayLike) -> None:
        """Set a tensor.

        A frozen weight is never written over. It moves to the new array, which nothing may change afterwards.
        """
        if place := self.layout.state_tensors.get(key):
            self.device.write(self.state, place, array)
        elif self.file and (place := self.layout.offloaded.get(key)):
            self.file.write(place.offset, _in_memory_order(np.asarray(array, place.dtype), place))
        else:
            self._move(key, array)
        self._corrupted.pop(key, None)

    def _move(self, key: StateKey, array: ArrayLike) -> None:
        place = self.layout.frozen[key[1]]
        array = np.asarray(array, place.dtype)
        if key[1] not in self._borrowed or raw_bytes(array) != raw_bytes(self.read(key)):
            array = _in_memory_order(array, place)
            self._borrowed[key[1]] = _as_bytes(detached(array))
            self.version = object()
            self.files |= files_behind([self.read(key)])

    def write_all(self, arrays: Mapping[StateKey, Array]) -> None:
        state_tensors = self.layout.state_tensors
        self.device.write_all(
            self.state, [(state_tensors[key], array) for key, array in arrays.items() if key in state_tensors]
        )
        for key in (key for key in arrays if key not in state_tensors):
            self.write(key, arrays[key])

    def with_new_state(self, layout: StoreLayout) -> WeightStore:
        """Return a store with the same frozen weights, and a state of zeros. It shares the file, if that still fits."""
        other = WeightStore(self.device, layout, self.constants)
        if self.file:
            is_same = layout.offloaded == self.layout.offloaded  # a disk may have no space for two
            other.file = self.file if is_same else StateFile(self.file.folder, layout.file_bytes)
        other._borrowed, other.files = dict(self._borrowed), set(self.files)
        return other


def _as_bytes(array: Array) -> Array:
    return read_only(np.require(array, requirements=["C", "A"]).reshape(-1).view(UINT8))


def _in_memory_order(array: Array, place: Place) -> Array:
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -place.strides[axis]))
