"""All of a trainer's state in one safetensors file. docs/reference/stored-formats.md has the format."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benday.backends.store import WeightStore
from benday.base.errors import CorruptedStateError, InputError, ModelError
from benday.base.files import PathLike, replacing_path
from benday.base.mapped import MappedFile, copied_out, require_unchanged
from benday.distributed.replicas import Replicas, together
from benday.formats.safetensors import write_tensors
from benday.ir.arrays import digest_of_arrays
from benday.ir.types import Array, Type, widened
from benday.runtime.checkpoints import device_state
from benday.runtime.checkpoints.identity import find_difference
from benday.runtime.checkpoints.state_files import FORMAT, VERSION, StoredState, describe_type, open_state
from benday.runtime.migrations import PresentModel, upgrade_metadata, upgrade_tensors
from benday.runtime.training.whole_state import WholeState
from benday.training.step_spec import COUNTERS, SCALE, StateKey, StepSpec


def _name(key: StateKey) -> str:
    return "/".join(key)


def write_file(
    path: PathLike,
    types: Mapping[str, Type],
    array_of: Callable[[str], Array],
    metadata: Mapping[str, str],
    sources: Iterable[MappedFile] = (),
) -> None:
    """Write tensors as safetensors, atomically. `sources` are the files in which the arrays lie."""
    with replacing_path(path) as temporary:
        write_tensors(temporary, types, array_of, metadata)
        require_unchanged(sources)


def _check_notes(notes: object, reserved: Collection[str]) -> None:
    if not isinstance(notes, Mapping) or not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise InputError(f"metadata is {notes!r:.100}. Give a dict from strings to strings, as by json.dumps.")
    for key in filter(reserved.__contains__, notes):
        raise InputError(f"metadata has the key {key!r}, which the checkpoint uses itself. Choose another.")


@dataclass(frozen=True)
class Checkpoint:
    """Every rank reads or writes it together, and only rank 0 needs to see the file."""

    path: PathLike
    step_spec: StepSpec
    weights: Iterable[str]  # frozen or not
    model: PresentModel
    state: WholeState
    replicas: Replicas | None

    @cached_property
    def _types(self) -> dict[StateKey, Type]:
        """Whole, in the file's layout, and with 16-bit weights widened, since NumPy has no bfloat16 of its own."""
        keys = (*(("weight", name) for name in self.weights), *self.step_spec.state_tensors)
        types = ((key, self.step_spec.weights[key[1]]) for key in keys)
        return COUNTERS | {key: Type(shape, widened(dtype)) for key, (shape, dtype) in types}

    @property
    def _optimizer(self) -> str:
        return self.step_spec.optimizer.__name__ if self.step_spec.optimizer else ""

    @property
    def _metadata(self) -> dict[str, str]:
        own = {"scaling": self.step_spec.scaling or "none", "optimizer": self._optimizer}
        return own | {"model": json.dumps(self.model.identity), "fixed": self.model.fixed}

    @cached_property
    def _frozen(self) -> list[StateKey]:
        return sorted(self._types.keys() - self.step_spec.state.keys())

    def device_metadata(self) -> dict[str, str]:
        """Return the metadata of an exported step's state, which has only the digest of the frozen weights."""
        return self._metadata | {"frozen": digest_of_arrays(map(self.state.read, self._frozen))}

    def write(self, notes: Mapping[str, str]) -> None:
        if self.replicas:
            self.replicas.require_same("save", "the call that they are making")
        metadata = {"format": FORMAT, "version": str(VERSION), **self._metadata}
        keys, store = {_name(key): key for key in self._types}, self.state.engine.store
        with together(self.replicas):
            _check_notes(notes, reserved=metadata)
            store.require_intact()
            if not self.step_spec.rank:
                types = {name: self._types[key] for name, key in keys.items()}
                write_file(
                    self.path, types, lambda name: self.state.read(keys[name]), {**metadata, **notes}, store.files
                )

    def _open(self) -> StoredState:
        """Open the file, and check that it belongs to this model and optimizer."""
        subject, stored = f"The checkpoint {str(self.path)!r}", open_state(self.path)
        metadata = upgrade_metadata(stored, self.model)
        if metadata.get("optimizer") != self._optimizer:
            raise ModelError(
                f"{subject} is of the optimizer {metadata.get('optimizer')}, not {self._optimizer}. Use that."
            )
        remedy = "Use the same model, trainable set and optimizer settings that it was saved with."
        left_out = set(self._frozen if metadata["format"] == device_state.FORMAT else ())
        expected = {_name(key): type for key, type in self._types.items() if key not in left_out}
        stored = upgrade_tensors(stored, self.model.model, expected, lambda name: self.state.read(("weight", name)))
        for name in sorted(expected.keys() ^ stored.types.keys()):
            raise ModelError(
                f"{subject} {'lacks' if name in expected else 'has the unexpected tensor'} {name!r}. {remedy}"
            )
        for name, type in expected.items():
            if stored.types[name] != describe_type(type):
                raise ModelError(f"{subject} has {name!r} as {stored.types[name]}, not {type}. {remedy}")
        if difference := find_difference(json.loads(metadata.get("model", "{}")), self.model.identity):
            raise ModelError(f"{subject} is of {difference}. {remedy}")
        has_other_frozen = left_out and metadata.get("frozen") != self.device_metadata()["frozen"]
        if has_other_frozen or metadata.get("fixed") != self.model.fixed:
            raise ModelError(
                f"{subject} was trained on other frozen weights, such as another LoRA base. Use the model file that "
                "it started from, or a new checkpoint file."
            )
        return stored

    def read(self) -> WeightStore:
        """Return a new store with the file's state, so that an error changes nothing."""
        step_spec, replicas, old = self.step_spec, self.replicas, self.state.engine.store
        if replicas:
            replicas.require_same("restore", "the call that they are making")
        with together(replicas):
            file = None if step_spec.rank else self._open()
            new = old.with_new_state(old.layout)
        present = set(file.types) if file else set()
        present = replicas.agree(present)[0] if replicas else present

        def take(key: StateKey, type: Type) -> None:
            if _name(key) not in present:  # it is a frozen weight in a device's library
                new.write(key, old.read(key))
                return
            with together(replicas):
                array = copied_out(file.array(_name(key))) if file else np.zeros(*type)
            if replicas:
                replicas.broadcast(array)
            with together(replicas):
                new.write(key, step_spec.own_shard(key, array))

        for key, type in self._types.items():
            try:
                take(key, type)
            except BaseException:
                if key in old.layout.offloaded:  # those come last, and go into the file that both stores have
                    old.mark_corrupted(CorruptedStateError("A restore was cut short."))
                raise
        metadata: dict[str, str] = file.metadata if file else {}
        metadata = replicas.agree(metadata)[0] if replicas else metadata
        if (
            step_spec.scaling != "dynamic" or metadata.get("scaling") != "dynamic"
        ):  # a fixed scale is a setting, not state
            new.write(SCALE, old.read(SCALE))
        return new
