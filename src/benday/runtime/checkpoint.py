"""All of a trainer's state in one safetensors file. docs/checkpoints.md describes the format."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from benday.errors import InputError, ModelError
from benday.files import PathLike, replacing_path
from benday.ir.types import Array, Type, widened
from benday.onnx_io.protos import all_nodes
from benday.runtime.memory import State
from benday.runtime.replicas import Replicas
from benday.training.recipe import SCALE, Recipe, SlotKey

FORMAT = "benday.checkpoint"
VERSION = 1


def _name(key: SlotKey) -> str:
    return "/".join(key)


def _stored_type(recipe: Recipe, key: SlotKey) -> Type:
    """Whole, in the file's layout, and with 16-bit weights widened, since NumPy has no bfloat16 of its own."""
    shape, dtype = recipe.state[key] if key[0] == "counter" else recipe.state["weight", key[1]]
    return Type(shape, widened(dtype))


def _is_sharded(recipe: Recipe, key: SlotKey) -> bool:
    return bool(recipe.shard_layouts) and key[0] not in ("weight", "counter")


def _identity(recipe: Recipe) -> dict[str, str]:
    """The graph's wiring tells apart models whose weights have the same names and shapes."""
    wiring = [(node.op_type, list(node.input), list(node.output)) for node in all_nodes(recipe.document.graph.node)]
    return {"optimizer": type(recipe.optimizer).__name__, "graph": hashlib.sha256(ascii(wiring).encode()).hexdigest()}


def _together(replicas: Replicas | None) -> AbstractContextManager[None]:
    return replicas.together() if replicas else nullcontext()


def save_state(
    path: PathLike, recipe: Recipe, state: State, replicas: Replicas | None, notes: Mapping[str, str]
) -> None:
    """Every rank calls it, and rank 0 writes."""
    if replicas:
        replicas.require_same("save", "the call that they are making")
    arrays = {}
    for key in state.slots:
        array, (shape, dtype) = state[key], _stored_type(recipe, key)
        if replicas and _is_sharded(recipe, key):
            order = recipe.order_of(key[1])
            array = (
                np.concatenate(replicas.agree(array))
                .reshape([shape[axis] for axis in order])
                .transpose(np.argsort(order))
            )
        if not recipe.rank:
            arrays[_name(key)] = np.asarray(array, dtype, order="C")
    with _together(replicas):
        if not recipe.rank:
            with replacing_path(path) as temporary:
                try:
                    save_file(
                        arrays,
                        temporary,
                        {
                            "format": FORMAT,
                            "version": str(VERSION),
                            "scaling": recipe.scaling or "none",
                            **_identity(recipe),
                            **notes,
                        },
                    )
                except SafetensorError as error:
                    raise InputError(f"Cannot write {str(path)!r}: {error}. Choose another place.") from error


def _open(path: PathLike, recipe: Recipe) -> Any:
    subject = f"The checkpoint {str(path)!r}"
    try:
        file: Any = safe_open(Path(path), "numpy")
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{subject} is missing, truncated or not a checkpoint ({error}). Use another.") from error
    metadata, identity = file.metadata() or {}, _identity(recipe)
    if metadata.get("format") != FORMAT or not metadata.get("version", "").isdecimal():
        raise ModelError(f"{subject} was not written by Trainer.save. To start from weights, set trainer.parameters.")
    if int(metadata["version"]) > VERSION:
        raise ModelError(f"{subject} has the newer format version {metadata['version']}. Upgrade Benday.")
    if metadata.get("optimizer") != identity["optimizer"]:
        raise ModelError(
            f"{subject} is of the optimizer {metadata.get('optimizer')}, not {identity['optimizer']}. Use that."
        )
    remedy = "Use the same model, trainable set and optimizer settings that it was saved with."
    expected = {_name(key): _stored_type(recipe, key) for key in recipe.state}
    for name in sorted(expected.keys() ^ set(file.keys())):
        raise ModelError(f"{subject} {'lacks' if name in expected else 'has the unexpected tensor'} {name!r}. {remedy}")
    for name, (shape, dtype) in expected.items():
        found = file.get_slice(name)
        if (tuple(found.get_shape()), found.get_dtype()) != (shape, f"{dtype.kind.upper()}{8 * dtype.itemsize}"):
            raise ModelError(
                f"{subject} has {name!r} as {found.get_dtype()}{found.get_shape()}, not {expected[name]}. {remedy}"
            )
    if metadata.get("graph") != identity["graph"]:
        raise ModelError(f"{subject} is of another model, whose weights only have the same names and shapes. {remedy}")
    return file


def read_state(path: PathLike, recipe: Recipe, old: State, new: State, replicas: Replicas | None) -> dict[str, str]:
    """Fill `new`, and return the file's metadata. Every rank calls it, and only rank 0 needs to see the file."""
    if replicas:
        replicas.require_same("restore", "the call that they are making")
    with _together(replicas):
        file = None if recipe.rank else _open(path, recipe)
    for key in new.slots:
        array: Array = np.array(file.get_tensor(_name(key))) if file else np.empty(*_stored_type(recipe, key))
        if replicas:
            replicas.broadcast(array)
        if _is_sharded(recipe, key):
            piece = recipe.pieces[key[1]]
            array = array.transpose(recipe.order_of(key[1])).reshape(-1)[piece.start : piece.stop]
        new[key][...] = array
    metadata: dict[str, str] = file.metadata() if file else {}
    metadata = replicas.agree(metadata)[0] if replicas else metadata
    if recipe.scaling != "dynamic" or metadata.get("scaling") != "dynamic":  # a fixed scale is a setting, not state
        new[SCALE][...] = old[SCALE]
    return metadata
