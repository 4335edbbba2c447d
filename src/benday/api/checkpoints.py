"""All of a trainer's state in one safetensors file. docs/checkpoints.md describes the format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from benday.api import device_state
from benday.api.whole_state import WholeState
from benday.backends.store import WeightStore
from benday.base.errors import ModelError, SpoiledError
from benday.base.files import PathLike, replacing_path
from benday.base.mapped import MappedFile, copied_out, require_unchanged
from benday.distributed.replicas import Replicas, together
from benday.formats.safetensors import read_tensors, write_tensors
from benday.ir.arrays import digest_of_arrays
from benday.ir.types import Array, Type, widened
from benday.models.token_rows import SUFFIX as TOKEN_ROWS
from benday.training.recipe import COUNTERS, SCALE, Recipe, SlotKey

FORMAT = "benday.checkpoint"
VERSION = 1


def _name(key: SlotKey) -> str:
    return "/".join(key)


def write_file(
    path: PathLike,
    types: Mapping[str, Type],
    array_of: Callable[[str], Array],
    metadata: Mapping[str, str],
    sources: Iterable[MappedFile] = (),
) -> None:
    """`sources` are the files in which the arrays lie."""
    with replacing_path(path) as temporary:
        write_tensors(temporary, types, array_of, metadata)
        require_unchanged(sources)


class _Contents(NamedTuple):
    metadata: dict[str, str]
    types: dict[str, str]  # as in F32[2, 3]
    array: Callable[[str], Array]


def _described(type: Type) -> str:
    return f"{type.dtype.kind.upper()}{8 * type.dtype.itemsize}{list(type.shape)}"


def _contents_of(path: PathLike, subject: str) -> _Contents:
    """Of a checkpoint, or of a device's state."""
    try:
        file: Any = safe_open(Path(path), "numpy")
        metadata = file.metadata() or {}
        version = {FORMAT: VERSION, device_state.FORMAT: device_state.VERSION}.get(metadata.get("format", ""))
        if not version or not metadata.get("version", "").isdecimal():
            raise ModelError(
                f"{subject} was not written by Trainer.save. To start from weights, set trainer.parameters."
            )
        if int(metadata["version"]) > version:
            raise ModelError(f"{subject} has the newer format version {metadata['version']}. Upgrade Benday.")
        if metadata["format"] == FORMAT:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            types = {name: f"{each.get_dtype()}{each.get_shape()}" for name, each in slices.items()}
            return _Contents(metadata, types, read_tensors(Path(path)).__getitem__)
        arrays = device_state.tensors_in(file.get_tensor("state"), metadata)
    except (SafetensorError, OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise ModelError(f"{subject} is missing, truncated or not a checkpoint ({error}). Use another.") from error
    types = {name: _described(Type(each.shape, each.dtype)) for name, each in arrays.items()}
    return _Contents(metadata, types, arrays.__getitem__)


@dataclass(frozen=True)
class Checkpoint:
    """Every rank reads or writes it together, and only rank 0 needs to see the file."""

    path: PathLike
    recipe: Recipe
    weights: Iterable[str]  # frozen or not
    wiring: str
    attributes: str
    fixed: str  # a digest of the model's other arrays
    formerly: Mapping[str, str]  # as in `Role`
    state: WholeState
    replicas: Replicas | None

    @cached_property
    def _types(self) -> dict[SlotKey, Type]:
        """Whole, in the file's layout, and with 16-bit weights widened, since NumPy has no bfloat16 of its own."""
        keys = (*(("weight", name) for name in self.weights), *self.recipe.slots)
        types = ((key, self.recipe.weights[key[1]]) for key in keys)
        return COUNTERS | {key: Type(shape, widened(dtype)) for key, (shape, dtype) in types}

    @property
    def _optimizer(self) -> str:
        return self.recipe.optimizer.__name__ if self.recipe.optimizer else ""

    @property
    def _metadata(self) -> dict[str, str]:
        own = {"scaling": self.recipe.scaling or "none", "optimizer": self._optimizer}
        return own | {"graph": self.wiring, "attributes": self.attributes, "fixed": self.fixed}

    @cached_property
    def _frozen(self) -> list[SlotKey]:
        return sorted(self._types.keys() - self.recipe.state.keys())

    def device_metadata(self) -> dict[str, str]:
        """A device's state leaves the frozen weights in its library, and has their digest."""
        return self._metadata | {"frozen": digest_of_arrays(map(self.state.read, self._frozen))}

    def write(self, notes: Mapping[str, str]) -> None:
        if self.replicas:
            self.replicas.require_same("save", "the call that they are making")
        metadata = {"format": FORMAT, "version": str(VERSION), **self._metadata, **notes}
        keys, store = {_name(key): key for key in self._types}, self.state.engine.store
        with together(self.replicas):
            store.require_intact()
            if not self.recipe.rank:
                types = {name: self._types[key] for name, key in keys.items()}
                write_file(self.path, types, lambda name: self.state.read(keys[name]), metadata, store.files)

    def _open(self) -> _Contents:
        subject = f"The checkpoint {str(self.path)!r}"
        metadata, types, _ = contents = _contents_of(self.path, subject)
        if metadata.get("optimizer") != self._optimizer:
            raise ModelError(
                f"{subject} is of the optimizer {metadata.get('optimizer')}, not {self._optimizer}. Use that."
            )
        remedy = "Use the same model, trainable set and optimizer settings that it was saved with."
        left_out = set(self._frozen if metadata["format"] == device_state.FORMAT else ())
        expected = {_name(key): type for key, type in self._types.items() if key not in left_out}
        present, formerly = set(types), {} if "fixed" in metadata else self.formerly
        # An earlier release may have trained what is now a constant, whose optimizer state has no use.
        extra = present - expected.keys()
        present -= {name for name in extra if self.formerly.get(name.partition("/")[2]) == "parameter"}
        if not any(name.endswith(TOKEN_ROWS) for name in present):  # a run from before they trained; they start anew
            expected = {name: type for name, type in expected.items() if not name.endswith(TOKEN_ROWS)}
        for name in sorted(each for each in expected.keys() ^ present if each.partition("/")[2] not in formerly):
            raise ModelError(
                f"{subject} {'lacks' if name in expected else 'has the unexpected tensor'} {name!r}. {remedy}"
            )
        for name in (name for name in expected if name in present):
            if types[name] != _described(expected[name]):
                raise ModelError(f"{subject} has {name!r} as {types[name]}, not {expected[name]}. {remedy}")
        if metadata.get("graph") != self.wiring and "node" not in formerly.values():
            raise ModelError(
                f"{subject} is of another model, whose weights only have the same names and shapes. {remedy}"
            )
        if metadata.get("attributes", self.attributes) != self.attributes:
            raise ModelError(f"{subject} is of a model whose nodes have other settings, such as LoRA's alpha. {remedy}")
        has_other_frozen = left_out and metadata.get("frozen") != self.device_metadata()["frozen"]
        if has_other_frozen or metadata.get("fixed", self.fixed) != self.fixed:
            raise ModelError(
                f"{subject} was trained on other frozen weights, such as another LoRA base. Use the model file that "
                "it started from, or a new checkpoint file."
            )
        return contents

    def read(self) -> tuple[WeightStore, dict[str, str]]:
        """A new store, so that an error changes nothing, and the file's metadata."""
        recipe, replicas, old = self.recipe, self.replicas, self.state.engine.store
        if replicas:
            replicas.require_same("restore", "the call that they are making")
        with together(replicas):
            file = None if recipe.rank else self._open()
            new = old.with_new_state(old.layout)
        present = set(file.types) if file else set()
        present = replicas.agree(present)[0] if replicas else present

        def take(key: SlotKey, type: Type) -> None:
            if _name(key) not in present and key[0] == "weight":  # it is in a device's library, or was a Constant node
                new.write(key, old.read(key))
                return
            with together(replicas):
                array = copied_out(file.array(_name(key))) if file and _name(key) in present else np.zeros(*type)
            if replicas:
                replicas.broadcast(array)
            with together(replicas):
                new.write(key, recipe.own_part(key, array))

        for key, type in self._types.items():
            try:
                take(key, type)
            except BaseException:
                if key in old.layout.offloaded:  # those come last, and go into the file that both stores have
                    old.spoil(SpoiledError("A restore was cut short."))
                raise
        metadata: dict[str, str] = file.metadata if file else {}
        metadata = replicas.agree(metadata)[0] if replicas else metadata
        if recipe.scaling != "dynamic" or metadata.get("scaling") != "dynamic":  # a fixed scale is a setting, not state
            new.write(SCALE, old.read(SCALE))
        return new, metadata
