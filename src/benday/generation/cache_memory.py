"""The memory of a KV cache, and the engines whose executables are compiled for its sizes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benday.api.selection import checked_patterns
from benday.backends.backend import Backend
from benday.backends.executable import Place
from benday.backends.store import StoreLayout, WeightStore
from benday.base.errors import MemoryLimitError
from benday.base.options import option
from benday.base.sizes import format_bytes
from benday.ir.network import NEXT
from benday.ir.types import Array, Type
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import CAPACITY, ROW_COUNT, SOURCE
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.step_specs import step_spec_for, store_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.training.step_spec import KV_CACHE, EntryPoint

#: An entry point of the decoding step, and its inputs.
Call = tuple[EntryPoint, dict[str, Array]]


class CacheSizes(NamedTuple):
    """The sequences that a KV cache has room for, the tokens of each, and those of its encoder if it has one."""

    rows: int
    capacity: int
    source: int = 0


class CacheMemory:
    """Keeps one KV cache at a time in the weight store of a decoding step, beside the frozen weights."""

    #: The engine of the cache that was last allocated.
    engine: Engine
    sizes = CacheSizes(0, 0)

    def __init__(self, model: ModuleModel, backend: Backend, memory_limit: int | None) -> None:
        self._signatures = {name: signature for name, signature in model.inputs.items() if NEXT + name in model.outputs}
        self._validator = InputValidator(model, kv_cache=self._signatures)
        self._step_spec = step_spec_for(model, memory_limit=memory_limit)
        self._backend, self.weights = backend, store_for(self._step_spec, model, backend)
        self._engines: dict[CacheSizes, Engine] = {}

    def names_along(self, axis: str) -> list[str]:
        """Return the cache's tensors that have the axis `CAPACITY`, or `SOURCE`."""
        return [name for name, signature in self._signatures.items() if axis in (signature.shape or ())]

    @property
    def recurrent_names(self) -> list[str]:
        """The cache's tensors that each token changes as a whole, so that no token can be taken back or read twice."""
        by_slot = {*self.names_along(CAPACITY), *self.names_along(SOURCE)}
        return [name for name in self._signatures if name not in by_slot]

    def read_recurrent_state(self) -> dict[str, Array]:
        return {name: self.engine.store.read((KV_CACHE, name)).copy() for name in self.recurrent_names}

    def write_recurrent_state(self, state: Mapping[str, Array]) -> None:
        self.engine.store.write_all({(KV_CACHE, name): array for name, array in state.items()})

    def _types(self, sizes: CacheSizes) -> dict[str, Type]:
        extents: dict[object, int] = {ROW_COUNT: sizes.rows, CAPACITY: sizes.capacity, SOURCE: sizes.source}
        return {
            name: Type(tuple(size if isinstance(size, int) else extents[size] for size in shape or ()), np.dtype(dtype))
            for name, (dtype, shape) in self._signatures.items()
        }

    def bytes_for(self, sizes: CacheSizes) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._types(sizes).values())

    def available_bytes(self) -> int:
        """Return what the device has free, or what the memory limit leaves beside the weights that cannot stream."""
        device, layout, limit = self.weights.device, self.weights.layout, self._step_spec.memory_limit
        available, streamed = device.available_bytes(), layout.mapped_bytes if device.is_host else 0
        if not device.is_host:  # it counts its copies of the frozen weights as free
            available = max(available - layout.total_bytes, 0)
        return available if limit is None else min(available, limit - (layout.total_bytes - streamed))

    def set_weights(self, arrays: Mapping[str, Array]) -> None:
        """Read those weights from other arrays from now on, which drops the cache."""
        self.release()
        self.weights.write_all({("weight", name): array for name, array in arrays.items()})

    def release(self) -> None:
        """Free the cache and the activations."""
        self.sizes = CacheSizes(0, 0)
        for engine in self._engines.values():
            engine.store = self.weights
            engine.release_arena()

    def allocate(self, sizes: CacheSizes) -> None:
        """Replace the cache with an empty one of those sizes."""
        self.release()
        step_spec = replace(self._step_spec, kv_cache=self._types(sizes))
        layout = StoreLayout.of(step_spec, self._backend.target.alignment)
        if layout.state_bytes > self.weights.device.available_bytes():
            raise MemoryLimitError(
                f"The keys and values of {sizes.capacity:,} tokens take {format_bytes(layout.state_bytes)}, and "
                f"{self._backend.noun} has no room for them. Shorten the prompt, or lower {option('max_new_tokens')}.",
                layout.state_bytes,
            )
        if sizes not in self._engines:
            compiler = Compiler(step_spec, checked_patterns(None), self._backend)
            self._engines[sizes] = Engine(self._validator, compiler, self.weights)
        self.engine = self._engines[sizes]
        self.engine.store = self.weights.with_new_state(layout)
        self.sizes = sizes

    def require_within_limit(self, calls: Iterable[Call]) -> None:
        """Under a memory limit, compile those calls now.

        If any does not fit, free the cache and raise an error that names a limit for them all.
        """
        limit, needed = self._step_spec.memory_limit, 0
        if limit is None:
            return
        for entry_point, batch in calls:
            try:
                self.engine.load(entry_point, self._validator.arrays(entry_point, batch))
            except MemoryLimitError as error:
                if error.minimum_bytes <= limit:  # it is the machine that has no room
                    raise
                needed = max(needed, error.minimum_bytes)
        if needed:
            sizes = self.sizes
            self.release()
            raise MemoryLimitError(
                f"{option('memory_limit')} is {format_bytes(limit)}, and generation needs {needed:,} bytes "
                f"({format_bytes(needed)}), of which {format_bytes(self.bytes_for(sizes))} is the keys and values "
                f"of {sizes.capacity:,} tokens. Set it to that, shorten the prompt, or lower "
                f"{option('max_new_tokens')}.",
                needed,
            )

    def copy_from(self, old_store: WeightStore) -> None:
        """Fill a decoder's cache from the store of an earlier one, which had room for fewer tokens."""
        for name, tensor_type in self._types(self.sizes).items():
            old = old_store.read((KV_CACHE, name))
            growth = [(0, size - old_size) for size, old_size in zip(tensor_type.shape, old.shape, strict=True)]
            self.engine.store.write((KV_CACHE, name), np.pad(old, growth))

    def copy_row(self, source: int, target: int, slots: int) -> None:
        """Copy at least the first `slots` slots of one row into another. Those must be whole panels of keys."""
        store, by_slot = self.engine.store, set(self.names_along(CAPACITY))
        for name in self._signatures:
            whole = store.layout.state_tensors[KV_CACHE, name]
            shape = list(whole.shape[1:])
            if name in by_slot and store.device.is_host:  # a card is written in one piece
                shape[1] = slots
            old, new = (
                Place(whole.offset + row * whole.size // whole.shape[0], whole.dtype, tuple(shape), whole.strides[1:])
                for row in (source, target)
            )
            store.device.write(store.state, new, store.device.read(store.state, old))
