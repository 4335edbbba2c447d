"""A multimodal model's files as its text model, and back. The other towers are kept beside it."""

import math
import re
from collections.abc import Mapping
from typing import Any

from benday.base.errors import ModelError
from benday.formats.pretrained import HeadKind, OtherTowers, Pretrained
from benday.ir.types import Array
from benday.models.pretrained.registry import architecture_of, class_for, multimodal_types
from benday.models.pretrained.vision import is_of_tower
from benday.models.pretrained.weights import plain_name

#: By how the name of a multimodal class ends.
HEAD_KINDS: dict[str, HeadKind] = {
    "ForConditionalGeneration": "causal-lm",
    "ForSequenceClassification": "sequence-classification",
    "Model": "base",
}
#: What a multimodal config says about its text model outside `text_config`.
OUTER_KEYS = (
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype"),
    *("id2label", "label2id", "num_labels", "problem_type", "quantization_config", "auto_map"),
)
BACKBONE = re.compile(r"((?:model\.)?language_model\.(?:model\.)?|model\.text_model\.)(?!lm_head\.).+")
HEAD = re.compile(r"(language_model\.)?(lm_head|score)\..*")


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in multimodal_types()


def text_config_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that a multimodal model's text model would have by itself. Any other is returned as it is."""
    if not is_multimodal(config):
        return dict(config)
    if not isinstance(own := config.get("text_config") or {}, dict):
        raise ModelError("config.json has a text_config that is no object. Fix it.")
    text = {"model_type": multimodal_types()[config["model_type"]], **own}
    outer = {key: config[key] for key in OUTER_KEYS if config.get(key) is not None}
    if isinstance(padding := outer.get("pad_token_id"), int) and padding >= own.get("vocab_size", math.inf):
        del outer["pad_token_id"]  # SmolVLM's class has a default for another vocabulary
    text |= outer
    text |= dict.fromkeys(architecture_of(text).unread_in_multimodal)
    listed = config.get("architectures")
    name = str(listed[0]) if isinstance(listed, list) and listed else "Model"
    kind = next((kind for ending, kind in HEAD_KINDS.items() if name.endswith(ending)), None)
    return text | {"architectures": [(kind and class_for(text, kind)) or name]}


def split_towers(
    config: Mapping[str, Any], kind: HeadKind, tensors: Mapping[str, Array]
) -> tuple[dict[str, Array], OtherTowers]:
    """Return the text model's tensors, and all that is needed to write the whole model again."""
    own = {name: tensor for name, tensor in tensors.items() if BACKBONE.fullmatch(name) or HEAD.fullmatch(name)}
    prefix = next((found[1] for name in own if (found := BACKBONE.fullmatch(name))), None)
    if prefix is None:
        raise ModelError(
            f"config.json has the model_type {config['model_type']!r}, but no weight is named as one of its "
            "language_model. Check that the two belong together."
        )
    return own, OtherTowers(config, kind, prefix, {name: tensors[name] for name in tensors if name not in own})


def kept_towers(source: Pretrained) -> OtherTowers | None:
    """Return the other towers if the model is still of their class. With another head it is a text model alone."""
    return source.towers if source.towers and source.towers.kind == source.kind else None


def name_in_file(name: str, towers: OtherTowers) -> str:
    """Return the name that one of the model's weights has among all towers' weights."""
    if is_of_tower(name, towers):
        return next(in_file for in_file in towers.tensors if plain_name(in_file) == name)
    if name.startswith("lm_head.") and towers.text_prefix == "language_model.model.":
        return f"language_model.{name}"
    return name if HEAD.fullmatch(name) else towers.text_prefix + name.removeprefix("model.")


def name_in_memory(name: str, source: Pretrained) -> str:
    """Return the name of one of the model's modules or weights once transformers has loaded `source.base`."""
    if not source.towers or HEAD.fullmatch(f"{name}."):
        return name
    if is_of_tower(name, source.towers):
        return f"model.{name}"
    owner = "text_model" if "text_model" in source.towers.text_prefix else "language_model"
    return f"{owner}.{name}" if source.kind == "base" else f"model.{owner}.{name.removeprefix('model.')}"


def whole_config(text: Mapping[str, Any], towers: OtherTowers) -> dict[str, Any]:
    """Return the multimodal config, with whatever has changed in that of its text model."""
    before = text_config_of(towers.config)
    changed = {key: value for key, value in text.items() if key not in before or before[key] != value}
    text_config = {**(towers.config.get("text_config") or {}), **changed}
    if "dtype" in text_config or "torch_dtype" in text_config:
        text_config |= {
            key: text.get("dtype", text.get("torch_dtype")) for key in ("dtype", "torch_dtype") if key in text_config
        }
    outer = {key: value for key, value in changed.items() if key in OUTER_KEYS}
    return {**towers.config, **outer, "text_config": text_config}
