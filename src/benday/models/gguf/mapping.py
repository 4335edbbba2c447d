"""From a model's config to a GGUF file's architecture and settings, and back."""

from collections.abc import Mapping
from typing import Any

from benday.base.errors import ModelError
from benday.ir.types import Array, Shape
from benday.models.gguf.layout import EMBEDDING, HEAD, ROPE_FACTORS, GgufLayout, Settings
from benday.models.gguf.tensors import TensorMapping
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.registry import all_architectures, architecture_of, class_for, model_type_of
from benday.models.pretrained.weights import Weights


def _own_layout(architecture: type[Architecture]) -> GgufLayout | None:
    """Return the layout that the class itself declares. A subclass computes something else than its parent."""
    return architecture.gguf if "gguf" in vars(architecture) else None


def layout_of(config: Mapping[str, Any]) -> GgufLayout:
    """Return the layout of the config's architecture, or refuse one that has none."""
    if layout := _own_layout(architecture_of(config)):
        return layout
    known = sorted(name for name, architecture in all_architectures().items() if _own_layout(architecture))
    raise ModelError(
        f"The model has the model_type {model_type_of(config)!r}, and Benday writes GGUF for {', '.join(known)}. Write "
        "the format 'transformers' or 'onnx'."
    )


def tensor_mapping_of(config: Mapping[str, Any]) -> TensorMapping:
    return TensorMapping(layout_of(config), {**architecture_of(config).defaults, **config})


def settings_of(config: Mapping[str, Any], tensor_count: int) -> Settings:
    """Return the file's settings for a model of so many weights, or refuse one that llama.cpp would not follow."""
    architecture = architecture_of(config)
    no_weights = Weights({}, {}, architecture.prefix, architecture.renamings)
    return architecture(Config(config, architecture.defaults, tensor_count), no_weights).gguf_settings()


def config_from_gguf(
    metadata: Mapping[str, Any], shapes: Mapping[str, Shape], rope_factors: Array | None = None
) -> dict[str, Any]:
    """Return the config.json of the causal language model in a file, without the ids of its special tokens.

    `shapes` are those of the file's tensors, rows first, and `rope_factors` is its tensor `ROPE_FACTORS`.
    """
    name = metadata.get("general.architecture")
    layouts = {model_type: _own_layout(architecture) for model_type, architecture in all_architectures().items()}
    names = {model_type: layout.name for model_type, layout in layouts.items() if layout}
    if name not in names.values():
        raise ModelError(
            f"The GGUF file has the architecture {name!r}, and Benday reads {', '.join(sorted({*names.values()}))}. "
            "Load the model's safetensors."
        )
    # Mistral's files are of the architecture "llama" too, and are read as Llama.
    model_type = str(name) if name in names else next(own for own in names if names[own] == name)
    settings = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(f"{name}.")}
    if EMBEDDING in shapes:
        settings["vocab_size"] = shapes[EMBEDDING][0]
    if rope_factors is not None:
        settings[ROPE_FACTORS] = rope_factors
    try:
        config = {
            "model_type": model_type,
            "vocab_size": shapes[EMBEDDING][0],
            "tie_word_embeddings": HEAD not in shapes,
        }
        config |= all_architectures()[model_type].config_from_gguf(settings, shapes.keys())
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ModelError(
            f"The GGUF file's settings are missing or malformed ({error!r}). Download it again."
        ) from error
    return config | {"architectures": [class_for(config, "causal-lm")]}
