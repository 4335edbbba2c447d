"""A trainer's weights, optimizer state and counters: reading, setting, saving and restoring them."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.mapped import copied_out
from benday.distributed.replicas import Replicas
from benday.ir.arrays import as_numbers, converted, digest_of_arrays
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.checkpoints.checkpoint import Checkpoint
from benday.runtime.checkpoints.identity import Identity, identity_of
from benday.runtime.engine import Engine
from benday.runtime.migrations import PresentModel
from benday.runtime.training.whole_state import WholeState
from benday.training.step_spec import COUNTERS


class TrainState:
    """The contents of a trainer's weight store, in the model's own shapes. Not thread-safe."""

    def __init__(self, engine: Engine, model: Model, with_loss: Model, weight_names: Collection[str]) -> None:
        """`with_loss` is the model itself, or what a loss function has extended it to."""
        self.engine = engine
        #: The weights that can be read and set, and that a checkpoint holds.
        self.weight_names = weight_names
        #: Its weights live in the store, so that dropping the user's `Model` frees theirs.
        self.model = model.without_arrays(engine.step_spec.weights)
        self._with_loss = self.model if with_loss is model else with_loss.without_arrays(with_loss.arrays)
        if replicas := engine.replicas:
            step_spec = engine.step_spec
            layout = (
                list(step_spec.state),
                step_spec.weights,
                step_spec.shards_optimizer,
                step_spec.shards_weights,
                step_spec.offloads,
            )
            replicas.require_same(layout, "the model or its settings")
        self.tensors = WholeState(engine, replicas)

    def start_alike(self, replicas: Replicas, model: Model, settings: Mapping[str, str]) -> None:
        """Check that all ranks have the same model and settings, and give them rank 0's weights and counters.

        Under sharding no store has a whole weight, so the weights come from `model`.
        """
        step_spec, store = self.engine.step_spec, self.engine.store

        def given(name: str) -> Array:
            return copied_out(model.arrays[name], step_spec.whole_type(name).dtype)

        self.frozen_digest = self._digest_of_frozen(
            lambda name: np.asarray(model.arrays[name], step_spec.whole_type(name).dtype)
        )
        for name, value in {**settings, "nodes": self.identity, "constant weights": self.frozen_digest}.items():
            replicas.require_same(value, f"their {name}")
        for key in (*COUNTERS, *(("weight", name) for name in self.weight_names)):
            array = store.read(key).copy() if key in COUNTERS else given(key[1])
            replicas.broadcast(array)
            store.write(key, step_spec.own_shard(key, array))

    def weight(self, name: str) -> Array:
        """Return a weight as a read-only array, which is valid until the next step."""
        return self.tensors.read(("weight", name))

    def checked_value(self, name: str, value: Any) -> Array:
        """Convert a user's value for a weight to the type in which that is held, and check its shape."""
        (shape, dtype), array = self.engine.step_spec.whole_type(name), as_numbers(name, value)
        if array.shape != shape:
            raise InputError(f"{name!r} has shape {list(shape)}, so it cannot be set to {list(array.shape)}.")
        return converted(name, array, dtype)

    def set_weight(self, name: str, value: Any) -> None:
        key, array = ("weight", name), self.checked_value(name, value)
        is_frozen = key not in self.engine.step_spec.state  # the store then keeps the array itself
        self.tensors.write(key, array.copy() if is_frozen else array)

    def live_model(self) -> Model:
        """Return the model with the present weights, which is valid until the next step.

        On a CPU its arrays are views of the store. Only a 16-bit weight that trains, and so is held wider, is copied.
        """
        arrays = dict(self.model.arrays)
        for name, type in self.engine.step_spec.weights.items():
            weight = self.weight(name)
            arrays[name] = weight if name in self.model.low_precision_names else weight.astype(type.dtype, copy=False)
        return self.model.with_arrays(arrays)

    def weights_digest(self) -> str:
        """Return a digest of the weights that a checkpoint holds, as they are now."""
        return digest_of_arrays(map(self.weight, sorted(self.weight_names)))

    @cached_property
    def frozen_digest(self) -> str:
        """A digest of the arrays that a checkpoint does not hold: a LoRA base, quantized weights and constants."""
        return self._digest_of_frozen(self.weight)

    def _digest_of_frozen(self, weight_of: Callable[[str], Array]) -> str:
        constants = self.model.arrays
        names = {*self.engine.step_spec.weights, *constants} - set(self.weight_names)
        return digest_of_arrays(constants[name] if name in constants else weight_of(name) for name in sorted(names))

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self.model)

    def checkpoint(self, path: PathLike) -> Checkpoint:
        model = PresentModel(self.model, self._with_loss, self.identity, self.frozen_digest)
        return Checkpoint(path, self.engine.step_spec, self.weight_names, model, self.tensors, self.engine.replicas)

    def restore(self, path: PathLike) -> None:
        checkpoint = self.checkpoint(path)
        self.engine.release_arena()  # the state is held twice for a moment
        self.engine.store = checkpoint.read()

    def make_space_for_whole_tensors(self) -> None:
        """Free the arena if memory is short, so that the tensors which are joined, read or merged add to no peak."""
        if self.engine.step_spec.offloads or self.engine.step_spec.shards_weights or self.engine.is_short_of_memory:
            self.engine.release_arena()
