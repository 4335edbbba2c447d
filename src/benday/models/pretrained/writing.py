"""From a tuned model to a folder that transformers, or timm or sentence-transformers, loads."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.folders import replacing_folder
from benday.base.mapped import MappedFile, files_behind, in_pieces, require_unchanged
from benday.formats.model_folder import CONFIG, WEIGHTS
from benday.formats.pretrained import Pretrained
from benday.formats.safetensors import write_tensors
from benday.formats.settings_files import json_bytes
from benday.ir.types import FLOAT32, Array, DType, Shape, Type
from benday.models.adapters import ArrayOf
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.expert_files import StoredRows
from benday.models.pretrained.multimodal import kept_towers, name_in_file, whole_config
from benday.models.pretrained.registry import architecture_of
from benday.models.rounding import rounded


def require_pretrained(model: Model, format: str = "transformers") -> tuple[ModuleModel, Pretrained]:
    if not isinstance(model, ModuleModel) or not model.pretrained:
        raise ModelError(
            f"The format {format!r} is for a model that was loaded from safetensors or GGUF, and not from ONNX, "
            "Builder or trace. Load its folder or hf://OWNER/REPO, or write ONNX. `benday export` converts an ONNX "
            "file that Benday wrote from such a model."
        )
    return model, model.pretrained


def source_of(model: Model) -> Pretrained:
    return require_pretrained(model)[1]


def with_files(model: Model, files: Mapping[str, bytes]) -> ModuleModel:
    """Return a pretrained model with those files in the place of its own tokenizer's, processor's or settings."""
    model, source = require_pretrained(model)
    return model.with_pretrained(source.with_files(files))


def float_weights(model: ModuleModel, array_of: ArrayOf) -> tuple[dict[str, Shape], ArrayOf]:
    """Return the shapes of the class's own weights, and their values with adapters and the output's scale worked in."""
    source, merged = source_of(model), model.merged_weights(array_of)

    def scaled(name: str) -> Array:
        is_scaled = source.output_scale is not None and name.rpartition(".")[0] == source.label_layer
        return np.asarray((merged(name).T * source.output_scale).T, FLOAT32) if is_scaled else merged(name)

    return merged.shapes, scaled


def float_pieces(model: ModuleModel, array_of: ArrayOf) -> Callable[[str, slice], Iterator[Array]]:
    """Return a function that yields some rows of a weight of `float_weights`, a few at a time."""
    label_layer, merged = source_of(model).label_layer, model.merged_weights(array_of)
    _, whole_of = float_weights(model, array_of)

    def pieces(name: str, rows: slice) -> Iterator[Array]:
        return iter([whole_of(name)[rows]]) if name.rpartition(".")[0] == label_layer else merged.pieces(name, rows)

    return pieces


def _in_file(model: ModuleModel, name: str, shape: Shape) -> list[StoredRows]:
    """Return the tensors that a file has for one of the model's weights."""
    source, parts = source_of(model), [StoredRows(name, shape, slice(None))]
    if expert_files := architecture_of(source.config).expert_files:
        parts = list(expert_files.stored(name, shape, model.expert_counts.get(name)))
    if (towers := kept_towers(source)) and "/" not in name:
        parts = [part._replace(name=name_in_file(part.name, towers)) for part in parts]
    return parts


def write_files(folder: Path, files: Mapping[str, bytes | Mapping[str, Any]]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json_bytes(content))


def write_weights(folder: Path, types: Mapping[str, Type], array_of: Callable[[str], Array | Iterator[Array]]) -> None:
    """Write the safetensors files.

    A name such as "2_Dense/linear.weight" is of a module of sentence-transformers, and goes into its folder.
    """
    for place in {name.rpartition("/")[0] for name in types}:
        full_names = {name.rpartition("/")[2]: name for name in types if name.rpartition("/")[0] == place}
        own_types = {name: types[full_name] for name, full_name in full_names.items()}

        def values(name: str, full_names: Mapping[str, str] = full_names) -> Array | Iterator[Array]:
            return array_of(full_names[name])

        write_tensors(folder / place / WEIGHTS, own_types, values)


def check_checkpoint(model: Model, array_of: ArrayOf) -> None:
    if unmerged := require_pretrained(model)[0].merged_weights(array_of).unmerged:
        raise ModelError(
            f"'{min(unmerged)}.lora_A' adapts a weight that is tied to the embedding, so it cannot be merged. Leave "
            "that layer out of LoRA's targets, or write PEFT's format or ONNX."
        )


def write_checkpoint(
    model: Model, path: PathLike, array_of: ArrayOf, sources: Collection[MappedFile], dtype: DType
) -> None:
    """Write the folder, with its weights in that type."""
    require_unchanged(sources)
    model, source = require_pretrained(model)
    (shapes, whole_of), pieces_of = float_weights(model, array_of), float_pieces(model, array_of)
    config, others = source.config, dict(source.buffers)
    if image := source.processor_config.get("image"):
        size = [image["height"], image["width"]]
        config, resized = architecture_of(config).for_image_size(config, size, shapes, whole_of)
        others |= resized
    ties = {} if config.get("tie_word_embeddings", True) else source.ties
    types = {name: Type(array.shape, array.dtype) for name, array in others.items()}
    types |= {name: Type(others[name].shape if name in others else shape, dtype) for name, shape in shapes.items()}
    types |= {second: types[first] for second, first in ties.items()}
    type_keys = [key for key in ("dtype", "torch_dtype") if key in config]
    if not type_keys and dtype != FLOAT32:
        type_keys = ["dtype"]
    config = {**config, **dict.fromkeys(type_keys, dtype.name)}

    parts = {part.name: (name, part) for name in types for part in _in_file(model, name, types[name].shape)}
    file_types = {in_file: Type(part.shape, types[name].dtype) for in_file, (name, part) in parts.items()}
    untouched: Mapping[str, Array] = {}
    if towers := kept_towers(source):
        config = whole_config(config, towers)
        untouched = {name: tensor for name, tensor in towers.tensors.items() if name not in parts}
        file_types |= {name: Type(tensor.shape, tensor.dtype) for name, tensor in untouched.items()}

    def stored(in_file: str) -> Iterator[Array]:
        if in_file in untouched:
            return in_pieces(untouched[in_file])
        name, part = parts[in_file]
        pieces = [others[name]] if name in others else pieces_of(ties.get(name, name), part.rows)
        return (rounded(name, piece, types[name].dtype) for piece in pieces)

    with replacing_folder(path, {"feeding": source.processor_config}) as folder:
        write_files(folder, {**source.files, CONFIG: config})
        write_weights(folder, file_types, stored)
        require_unchanged({*sources, *files_behind(untouched.values())})
