"""All of a trainer's state in one safetensors file. docs/checkpoints.md describes the format."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from benday.api import device_state
from benday.backends.store import WeightStore
from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike, replacing_path
from benday.base.mapped import MappedFile, require_unchanged
from benday.distributed.replicas import Replicas
from benday.ir.arrays import digest_of_arrays
from benday.ir.types import Array, Type, widened
from benday.training.recipe import COUNTERS, SCALE, Recipe, SlotKey

FORMAT = "benday.checkpoint"
VERSION = 1


def _name(key: SlotKey) -> str:
    return "/".join(key)


def write_tensors(
    path: PathLike, arrays: dict[str, Array], metadata: dict[str, str] | None = None, sources: Iterable[MappedFile] = ()
) -> None:
    """`sources` are the files in which the arrays lie."""
    with replacing_path(path) as temporary:
        try:
            save_file(arrays, temporary, metadata)
        except SafetensorError as error:
            raise InputError(f"Cannot write {str(path)!r}: {error}. Choose another place.") from error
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
            return _Contents(metadata, types, file.get_tensor)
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

    def _is_sharded(self, key: SlotKey) -> bool:
        return self.recipe.is_sharded and key[0] not in ("weight", "counter")

    def _together(self) -> AbstractContextManager[None]:
        return self.replicas.together() if self.replicas else nullcontext()

    def whole(self, store: WeightStore, key: SlotKey) -> Array:
        """A tensor of the store, joined from all ranks if each has a piece."""
        array = store.read(key)
        if self.replicas and self._is_sharded(key):
            order, shape = self.recipe.order_of(key[1]), self._types[key].shape
            array = np.concatenate(self.replicas.agree(array)).reshape([shape[axis] for axis in order])
            array = array.transpose(np.argsort(order))
        return array

    @property
    def _metadata(self) -> dict[str, str]:
        own = {"scaling": self.recipe.scaling or "none", "optimizer": self._optimizer}
        return own | {"graph": self.wiring, "attributes": self.attributes, "fixed": self.fixed}

    @cached_property
    def _frozen(self) -> list[SlotKey]:
        return sorted(self._types.keys() - self.recipe.state.keys())

    def device_metadata(self, store: WeightStore) -> dict[str, str]:
        """A device's state leaves the frozen weights in its library, and has their digest."""
        return self._metadata | {"frozen": digest_of_arrays(map(store.read, self._frozen))}

    def write(self, store: WeightStore, notes: Mapping[str, str]) -> None:
        recipe, arrays = self.recipe, {}
        if self.replicas:
            self.replicas.require_same("save", "the call that they are making")
        for key, (_, dtype) in self._types.items():
            array = self.whole(store, key)
            if not recipe.rank:
                arrays[_name(key)] = np.asarray(array, dtype, order="C")
        metadata = {"format": FORMAT, "version": str(VERSION), **self._metadata, **notes}
        with self._together():
            if not recipe.rank:
                write_tensors(self.path, arrays, metadata, store.files)

    def _open(self, store: WeightStore) -> _Contents:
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
        has_other_frozen = left_out and metadata.get("frozen") != self.device_metadata(store)["frozen"]
        if has_other_frozen or metadata.get("fixed", self.fixed) != self.fixed:
            raise ModelError(
                f"{subject} was trained on other frozen weights, such as another LoRA base. Use the model file that "
                "it started from, or a new checkpoint file."
            )
        return contents

    def read(self, old: WeightStore) -> tuple[WeightStore, dict[str, str]]:
        """A new store, so that an error changes nothing, and the file's metadata."""
        recipe, replicas, new = self.recipe, self.replicas, old.with_new_state(old.layout)
        if replicas:
            replicas.require_same("restore", "the call that they are making")
        with self._together():
            file = None if recipe.rank else self._open(old)
        present = set(file.types) if file else set()
        present = replicas.agree(present)[0] if replicas else present
        for key, type in self._types.items():
            if _name(key) not in present:  # it is frozen in a device's library, or was in a Constant node
                if key[0] == "weight":
                    new.write(key, old.read(key))
                continue
            array: Array = np.array(file.array(_name(key))) if file else np.empty(*type)

            if replicas:
                replicas.broadcast(array)
            if self._is_sharded(key):
                piece = recipe.pieces[key[1]]
                array = array.transpose(recipe.order_of(key[1])).reshape(-1)[piece.start : piece.stop]
            new.write(key, array)
        metadata: dict[str, str] = file.metadata if file else {}
        metadata = replicas.agree(metadata)[0] if replicas else metadata
        if recipe.scaling != "dynamic" or metadata.get("scaling") != "dynamic":  # a fixed scale is a setting, not state
            new.write(SCALE, old.read(SCALE))
        return new, metadata
