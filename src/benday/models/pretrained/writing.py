"""From a tuned model to a folder that transformers, or timm or sentence-transformers, loads."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.folders import replacing_folder
from benday.base.mapped import MappedFile, require_unchanged
from benday.formats.model_folder import CONFIG, WEIGHTS
from benday.formats.onnx.document import Document, Role
from benday.formats.pretrained import Pretrained
from benday.formats.safetensors import write_tensors
from benday.formats.settings_files import json_bytes
from benday.ir.types import FLOAT32, Array, Type
from benday.models.lora import adapter_names, drop_adapters, factors_of, merge_adapters
from benday.models.pretrained.building import architecture_of
from benday.models.quantizing import quantized_weights, table_names

ArrayOf = Callable[[str], Array]


def source_of(document: Document, format: str) -> Pretrained:
    if not document.pretrained:
        raise ModelError(
            f"The format {format!r} is for a model that was loaded from a checkpoint, and not from ONNX or Builder. "
            "Load its folder or hf://OWNER/REPO/model.safetensors, or write ONNX."
        )
    return document.pretrained


def merged(document: Document, array_of: ArrayOf) -> tuple[Document, ArrayOf]:
    """Its weights in floats, with its adapters and the factors of its outputs worked in. Its nodes no longer fit."""
    source, document = source_of(document, "transformers"), document.copy()
    weights = quantized_weights(document, array_of)
    factors = {f"{each.module}.weight": each for each in factors_of(document, array_of)} if weights else {}
    floats = merge_adapters(document, array_of)
    drop_adapters(document, [name.removesuffix(".weight") for name in weights])
    document.remove_initializers(table_names(document))
    for name, weight in weights.items():
        document.add_initializer(name, weight.stand_in, Role(False, "a quantized weight"))

    def plain(name: str) -> Array:
        if name not in weights:
            return floats(name)
        change = np.asarray(own.down * own.scale @ own.up if (own := factors.get(name)) else 0, FLOAT32)
        return np.asarray(weights[name].decoded() + (change.T if weights[name].is_transposed else change))

    def scaled(name: str) -> Array:
        is_scaled = source.spread is not None and name.rpartition(".")[0] == source.label_layer
        return np.asarray((plain(name).T * source.spread).T, FLOAT32) if is_scaled else plain(name)

    return document, scaled


def write_files(folder: Path, files: Mapping[str, bytes | Mapping[str, Any]]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json_bytes(content))


def write_weights(folder: Path, types: Mapping[str, Type], array_of: ArrayOf) -> None:
    """A name such as "2_Dense/linear.weight" is of a module of sentence-transformers, and goes into its folder."""
    for place in {name.rpartition("/")[0] for name in types}:
        full_names = {name.rpartition("/")[2]: name for name in types if name.rpartition("/")[0] == place}
        own_types = {name: types[full_name] for name, full_name in full_names.items()}

        def values(name: str, full_names: Mapping[str, str] = full_names) -> Array:
            return array_of(full_names[name])

        write_tensors(folder / place / WEIGHTS, own_types, values)


def check_checkpoint(document: Document, array_of: ArrayOf) -> None:
    if left := adapter_names(merged(document, array_of)[0]):
        raise ModelError(
            f"{min(left)!r} adapts a weight that is tied to the embedding, so it cannot be merged. Leave that layer "
            "out of LoRA's targets, or write PEFT's format or ONNX."
        )


def write_checkpoint(document: Document, path: PathLike, array_of: ArrayOf, sources: Collection[MappedFile]) -> None:
    """All in float32, since 16 bits would round away most of what a short tuning changes."""
    require_unchanged(sources)
    source, (document, array_of) = source_of(document, "transformers"), merged(document, array_of)
    shapes, config, others = document.initializer_shapes, source.config, dict(source.kept)
    if image := source.feeding.get("image"):
        size = [image["height"], image["width"]]
        config, resized = architecture_of(config).for_image_size(config, size, shapes, array_of)
        others |= resized
    ties = {} if config.get("tie_word_embeddings", True) else source.ties
    types = {name: Type(shapes[ties.get(name, name)], FLOAT32) for name in (*shapes, *ties)}
    types |= {name: Type(array.shape, array.dtype) for name, array in others.items()}
    config = {**config, **{key: "float32" for key in ("dtype", "torch_dtype") if key in config}}
    with replacing_folder(path, {"feeding": source.feeding}) as folder:
        write_files(folder, {**source.files, CONFIG: config})
        write_weights(folder, types, lambda name: others[name] if name in others else array_of(ties.get(name, name)))
        require_unchanged(sources)
