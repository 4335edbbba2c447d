"""The one home of every weight, which all of a model's images share.

What a step can change lies in one block, the state. A frozen weight is read where the model has it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from benday.backends.device import Allocation, Device
from benday.backends.image import Place
from benday.base.mapped import files_behind
from benday.base.sizes import round_up
from benday.ir.arrays import raw_bytes
from benday.ir.types import Array, Type
from benday.training.recipe import Recipe, SlotKey


@dataclass(frozen=True)
class StoreLayout:
    slots: dict[SlotKey, Place]  # in the state
    frozen: dict[str, Place]  # each in memory of its own
    state_bytes: int

    @staticmethod
    def of(recipe: Recipe, alignment: int) -> StoreLayout:
        def order(name: str, type: Type) -> Sequence[int] | None:
            return recipe.orders.get(name) if len(type.shape) > 1 else None  # a rank's piece of it is flat

        slots, end = {}, 0
        for key, type in recipe.state.items():
            slots[key] = Place.dense(type, order(key[1], type), end)
            end += round_up(slots[key].size, alignment)
        types = {name: recipe.frozen_type(name) for name in recipe.weights if ("weight", name) not in slots}
        return StoreLayout(slots, {name: Place.dense(type, order(name, type)) for name, type in types.items()}, end)

    @cached_property
    def total_bytes(self) -> int:
        return self.state_bytes + sum(place.size for place in self.frozen.values())


class WeightStore:
    def __init__(self, device: Device, layout: StoreLayout, constants: Mapping[str, Array]) -> None:
        """Its state is zero, and each frozen weight must be written before it is read."""
        self.device, self.layout, self._constants = device, layout, constants
        self.state = device.allocate(layout.state_bytes)
        self._borrowed: dict[str, Allocation] = {}
        #: Replaced whenever a weight moves, so that an executable can tell whether its addresses still hold.
        self.version = object()
        #: Those in which its constants and frozen weights lie. Whoever has read any checks them afterwards.
        self.files = files_behind(constants.values())

    def borrow(self, name: str) -> Allocation:
        """The memory of a frozen weight or a constant."""
        if name not in self._borrowed:
            self._borrowed[name] = self.device.adopt(self._constants[name])
        return self._borrowed[name]

    def read(self, key: SlotKey) -> Array:
        """A read-only array in the tensor's own shape. Copy it to keep it."""
        if place := self.layout.slots.get(key):
            return self.device.read(self.state, place)
        return self.device.read(self._borrowed[key[1]], self.layout.frozen[key[1]])

    def write(self, key: SlotKey, array: ArrayLike) -> None:
        """A frozen weight is never written over. It moves to the new array, which nothing may change afterwards."""
        if place := self.layout.slots.get(key):
            self.device.write(self.state, place, array)
            return
        place = self.layout.frozen[key[1]]
        array = np.asarray(array, place.dtype)
        if key[1] not in self._borrowed or raw_bytes(array) != raw_bytes(self.read(key)):
            order = sorted(range(array.ndim), key=lambda axis: -place.strides[axis])
            self._borrowed[key[1]], self.version = self.device.adopt(array.transpose(order)), object()
            self.files |= files_behind([self.read(key)] if self.device.is_host else [])

    def write_all(self, arrays: Mapping[SlotKey, Array]) -> None:
        slots = self.layout.slots
        self.device.write_all(self.state, [(slots[key], array) for key, array in arrays.items() if key in slots])
        for key in (key for key in arrays if key not in slots):
            self.write(key, arrays[key])

    def with_new_state(self, layout: StoreLayout) -> WeightStore:
        """A store with the same frozen weights, and a state of zeros."""
        other = WeightStore(self.device, layout, self._constants)
        other._borrowed, other.files = dict(self._borrowed), set(self.files)
        return other
