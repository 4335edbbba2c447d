"""All of a trainer's state in one safetensors file. docs/checkpoints.md describes the format."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from benday.backends.store import WeightStore
from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike, replacing_path
from benday.base.mapped import require_unchanged
from benday.distributed.replicas import Replicas
from benday.ir.types import Array, Type, widened
from benday.training.recipe import COUNTERS, SCALE, Recipe, SlotKey

FORMAT = "benday.checkpoint"
VERSION = 1


def _name(key: SlotKey) -> str:
    return "/".join(key)


@dataclass(frozen=True)
class Checkpoint:
    """Every rank reads or writes it together, and only rank 0 needs to see the file."""

    path: PathLike
    recipe: Recipe
    weights: Iterable[str]  # frozen or not
    wiring: str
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

    def write(self, store: WeightStore, notes: Mapping[str, str]) -> None:
        recipe, replicas, arrays = self.recipe, self.replicas, {}
        if replicas:
            replicas.require_same("save", "the call that they are making")
        for key, (shape, dtype) in self._types.items():
            array = store.read(key)
            if replicas and self._is_sharded(key):
                order = recipe.order_of(key[1])
                array = np.concatenate(replicas.agree(array)).reshape([shape[axis] for axis in order])
                array = array.transpose(np.argsort(order))
            if not recipe.rank:
                arrays[_name(key)] = np.asarray(array, dtype, order="C")
        metadata = {"format": FORMAT, "version": str(VERSION), "scaling": recipe.scaling or "none"}
        metadata |= {"optimizer": self._optimizer, "graph": self.wiring, "fixed": self.fixed, **notes}
        with self._together():
            if not recipe.rank:
                with replacing_path(self.path) as temporary:
                    try:
                        save_file(arrays, temporary, metadata)
                        require_unchanged(store.files)

                    except SafetensorError as error:
                        raise InputError(f"Cannot write {str(self.path)!r}: {error}. Choose another place.") from error

    def _open(self) -> Any:
        subject = f"The checkpoint {str(self.path)!r}"
        try:
            file: Any = safe_open(Path(self.path), "numpy")
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{subject} is missing, truncated or not a checkpoint ({error}). Use another.") from error
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT or not metadata.get("version", "").isdecimal():
            raise ModelError(
                f"{subject} was not written by Trainer.save. To start from weights, set trainer.parameters."
            )
        if int(metadata["version"]) > VERSION:
            raise ModelError(f"{subject} has the newer format version {metadata['version']}. Upgrade Benday.")
        if metadata.get("optimizer") != self._optimizer:
            raise ModelError(
                f"{subject} is of the optimizer {metadata.get('optimizer')}, not {self._optimizer}. Use that."
            )
        remedy = "Use the same model, trainable set and optimizer settings that it was saved with."
        expected = {_name(key): type for key, type in self._types.items()}
        present, formerly = set(file.keys()), {} if "fixed" in metadata else self.formerly
        for name in sorted(each for each in expected.keys() ^ present if each.partition("/")[2] not in formerly):
            raise ModelError(
                f"{subject} {'lacks' if name in expected else 'has the unexpected tensor'} {name!r}. {remedy}"
            )
        for name in (name for name in expected if name in present):
            shape, dtype = expected[name]

            found = file.get_slice(name)
            if (tuple(found.get_shape()), found.get_dtype()) != (shape, f"{dtype.kind.upper()}{8 * dtype.itemsize}"):
                raise ModelError(
                    f"{subject} has {name!r} as {found.get_dtype()}{found.get_shape()}, not {expected[name]}. {remedy}"
                )
        if metadata.get("graph") != self.wiring and "node" not in formerly.values():
            raise ModelError(
                f"{subject} is of another model, whose weights only have the same names and shapes. {remedy}"
            )
        if metadata.get("fixed", self.fixed) != self.fixed:
            raise ModelError(
                f"{subject} was trained on other frozen weights, such as another LoRA base. Use the model file that "
                "it started from, or a new checkpoint file."
            )
        return file

    def read(self, old: WeightStore) -> tuple[WeightStore, dict[str, str]]:
        """A new store, so that an error changes nothing, and the file's metadata."""
        recipe, replicas, new = self.recipe, self.replicas, old.with_new_state(old.layout)
        if replicas:
            replicas.require_same("restore", "the call that they are making")
        with self._together():
            file = None if recipe.rank else self._open()
        present = set(file.keys()) if file else set()
        present = replicas.agree(present)[0] if replicas else present
        for key, type in self._types.items():
            if _name(key) not in present:  # it was in a Constant node when the file was written
                if key[0] == "weight":
                    new.write(key, old.read(key))
                continue
            array: Array = np.array(file.get_tensor(_name(key))) if file else np.empty(*type)

            if replicas:
                replicas.broadcast(array)
            if self._is_sharded(key):
                piece = recipe.pieces[key[1]]
                array = array.transpose(recipe.order_of(key[1])).reshape(-1)[piece.start : piece.stop]
            new.write(key, array)
        metadata: dict[str, str] = file.metadata() if file else {}
        metadata = replicas.agree(metadata)[0] if replicas else metadata
        if recipe.scaling != "dynamic" or metadata.get("scaling") != "dynamic":  # a fixed scale is a setting, not state
            new.write(SCALE, old.read(SCALE))
        return new, metadata
