"""Upgrading stored training states of version 1 as they are read. No other module knows an older format.

Version 1 gained records over time. Each record that a file has is checked, and one that it lacks is taken to agree.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benday.data.collation.dataset import Dataset
from benday.formats.onnx.graph import OnnxGraph
from benday.ir.arrays import raw_bytes
from benday.ir.types import Array, Type
from benday.models.model import Model
from benday.models.onnx.model import OnnxModel
from benday.models.onnx.token_rows import SUFFIX as TOKEN_ROWS
from benday.models.onnx.token_rows import without_token_rows
from benday.runtime.checkpoints.identity import Identity
from benday.runtime.checkpoints.state_files import StoredState, describe_type

#: Their files give other tokens or labels than in the releases whose runs recorded no "best_position".
TASKS_READ_DIFFERENTLY = ("chat", "lm", "seq2seq", "tag", "multi-label", "embed")
DATA_DIGESTS = ("training set", "validation set")
SCHEDULE = "learning rate schedule"
UNCHECKED_DATA = (
    "This run began in an earlier release, which read or split its data differently. Benday cannot check that the "
    "data is the same, and the model may have been trained on validation rows. Run `benday evaluate` on other rows."
)


class PresentModel(NamedTuple):
    """The model that a state is to be restored into."""

    model: Model  # without its arrays
    with_loss: Model  # the same, or what a loss function has extended it to
    identity: Identity
    fixed: str  # the digest of the arrays that a checkpoint does not hold


class PresentRun(NamedTuple):
    """The run that is to go on from a training checkpoint."""

    config: Mapping[str, object]
    training: Dataset
    validation: Dataset | None
    trained_names: Sequence[str]  # the tensors that steps change


def _is_old(stored: StoredState) -> bool:
    return int(stored.metadata["version"]) < 2


def upgrade_metadata(stored: StoredState, present: PresentModel) -> dict[str, str]:
    """Return the file's metadata with the records of version 2 that identify its model.

    Those are the present model's wherever the old records agree with that model.
    """
    metadata = stored.metadata
    if not _is_old(stored):
        return metadata
    identity = dict(present.identity)
    # The old digests are of generated nodes, which a pretrained model no longer has.
    if isinstance(present.model, OnnxModel):
        graph = without_token_rows(present.with_loss.to_onnx())
        had_other_nodes = graph.lifted and "fixed" not in metadata
        if metadata.get("graph") != graph.wiring_digest and not had_other_nodes:
            identity = {"graph": metadata.get("graph")}
        elif metadata.get("attributes") not in (None, without_token_rows(present.model.onnx_graph).attributes_digest):
            identity = {"graph": identity["graph"], "attributes": metadata["attributes"]}
    return {"fixed": present.fixed} | metadata | {"model": json.dumps(identity)}


def upgrade_tensors(
    stored: StoredState, model: Model, expected: Mapping[str, Type], present_weight: Callable[[str], Array]
) -> StoredState:
    """Add the `expected` tensors that the file's release did not train, and drop those that no longer train."""
    if not _is_old(stored):
        return stored
    untrained = set()
    if "fixed" not in stored.metadata and isinstance(model, OnnxModel):
        untrained = _once_constants(model.onnx_graph)
    if _lacks_token_rows(stored):
        untrained.update(name for name in model.roles if name.endswith(TOKEN_ROWS))
    buffers = {name for name, role in model.roles.items() if role.is_buffer}

    def weight_of(tensor: str) -> str:
        return tensor.partition("/")[2]

    types = {name: type for name, type in stored.types.items() if name in expected or weight_of(name) not in buffers}
    missing = expected.keys() - types.keys()
    added = {name for name in missing if weight_of(name) in untrained}
    if "fixed" not in stored.metadata:  # a buffer was then a parameter, which may have been the base of LoRA
        added |= {name for name in missing if weight_of(name) in buffers}

    def array(name: str) -> Array:
        if name not in added:
            return stored.array(name)
        if name.startswith("weight/") and not name.endswith(TOKEN_ROWS):
            return present_weight(weight_of(name)).astype(expected[name].dtype)
        return np.zeros(*expected[name])

    return StoredState(stored.metadata, types | {name: describe_type(expected[name]) for name in added}, array)


def _lacks_token_rows(stored: StoredState) -> bool:
    return not any(name.endswith(TOKEN_ROWS) for name in stored.types)


def _once_constants(model: OnnxGraph) -> set[str]:
    """Return the weights that were constants to the releases whose files have no record "fixed"."""
    quantized_layers = (node for node in model.all_nodes if node.op_type == "MatMulNBits")
    return {*model.lifted, *(bias for node in quantized_layers for bias in node.inputs[5:6])}


def kept_defaults(stored: StoredState) -> dict[str, Any]:
    """Return the defaults that the file's run began with, by the name of their option."""
    progress = json.loads(stored.metadata["progress"])
    if not _is_old(stored):
        return dict(progress["defaults"])
    config = progress["course"]
    defaults: dict[str, Any] = {"precision": "float32"}
    if config.get("precision") in ("bfloat16", "float16"):
        defaults["precision"] = config["precision"]
    if "loss" not in config:  # class weights came later than that record
        defaults["class_weights"] = False
    return defaults


def upgrade_progress(stored: StoredState, run: PresentRun) -> dict[str, Any] | None:
    """Return the record of the file's run as version 2 has it, or None if `Trainer.save` wrote the file."""
    progress: dict[str, Any] | None = json.loads(stored.metadata.get("progress", "null"))
    if not progress or not _is_old(stored):
        return progress
    old_config = progress["course"]
    config = {name: old_config.get(name, value) for name, value in run.config.items()}
    if "training set" not in old_config and old_config["data"] != _digest_of_values(run.training):
        config["training set"] = old_config["data"]
    if SCHEDULE in old_config:  # its samples were by parameter group
        config[SCHEDULE] = {}
    best_names = list(run.trained_names)
    if _lacks_token_rows(stored) and any(name.endswith(TOKEN_ROWS) for name in best_names):
        best_names = [name for name in best_names if not name.endswith(TOKEN_ROWS)]
        config |= {name: value for name, value in run.config.items() if _covers_each_parameter(name)}
    upgraded = {"history": [], "best": None, "best_position": None, "top_errors": None, "cautions": [], **progress}
    upgraded |= {"course": config, "best_names": best_names, "defaults": kept_defaults(stored)}
    has_other_data = any(config[name] != run.config[name] for name in DATA_DIGESTS)
    if has_other_data and "best_position" not in progress:
        upgraded |= _excuse_other_data(upgraded, run)
    return upgraded


def _covers_each_parameter(name: str) -> bool:
    """Return whether that record of a run changes when one more parameter trains."""
    return name.startswith("setting of") or name in ("learning rate", "trainable set", "starting model")


def _excuse_other_data(progress: Mapping[str, Any], run: PresentRun) -> dict[str, Any]:
    """Return the changes that let a run go on if its release would have read or split the same files differently."""
    inputs = np.concatenate([dataset.input_hashes() for dataset in (run.training, run.validation) if dataset])
    has_duplicates = len(np.unique(inputs)) < len(inputs)
    if run.config["task"] not in TASKS_READ_DIFFERENTLY and not has_duplicates:
        return {}
    return {
        "course": progress["course"] | {name: run.config[name] for name in DATA_DIGESTS},
        "history": [] if has_duplicates else progress["history"],  # scores of memorized rows must not win
        "cautions": [UNCHECKED_DATA],
    }


def _digest_of_values(dataset: Dataset) -> str:
    """Return the record "data", which covers only the values, and images by their names."""
    digest = hashlib.sha256()
    for array in dataset.arrays.values():
        for part in array if array.dtype.hasobject else [array]:
            digest.update(os.fsencode(part.name) if isinstance(part, Path) else raw_bytes(part))
    return digest.hexdigest()
