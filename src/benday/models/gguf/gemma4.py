"""Gemma 4 in a GGUF file, which lists for each layer what a config.json derives from a few settings."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from benday.ir.types import FLOAT32
from benday.models.gguf.layout import (
    KEY_HEADS,
    ROPE_FACTORS,
    Settings,
    for_each_layer,
    unimplemented_in_file,
    unlike_llama_cpp,
    without,
)
from benday.models.gguf.rotary import BASE, ROTATED_FEATURES, rotary_from_gguf
from benday.models.pretrained.rotary import FULL, PARTIAL, SLIDING, RotaryEmbedding

SETTINGS = {
    "sliding_window": "attention.sliding_window",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
EXPERT_SETTINGS = {
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
WINDOWED_HEAD_SIZES = "attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"
HAS_WINDOW, WINDOWED_BASE = "attention.sliding_window_pattern", "rope.freq_base_swa"
#: A file divides a frequency by this where the features are not rotated.
UNROTATED = 1e30


def _shares_the_same_keys(layer_types: Sequence[str], shared_layers: int) -> bool:
    """llama.cpp takes the shared keys from the last two layers that have their own, whatever their types."""
    return not shared_layers or list(layer_types[:-shared_layers][-2:]) == [SLIDING, FULL]


def check_shared_keys(layer_types: Sequence[str], shared_layers: int) -> None:
    if not _shares_the_same_keys(layer_types, shared_layers):
        raise unlike_llama_cpp("num_kv_shared_layers", shared_layers)


def rotary_to_gguf(of_full: RotaryEmbedding, of_windowed: RotaryEmbedding) -> dict[str, Any]:
    """Return the settings for the rotary positions of both types of layer, or refuse them."""
    for rotary, implemented in ((of_full, ("default", "proportional")), (of_windowed, ("default",))):
        if rotary.settings["rope_type"] not in implemented:
            raise unlike_llama_cpp("rope_parameters", dict(rotary.settings))
    with np.errstate(divide="ignore"):
        divisors = np.minimum(of_full.divisors, UNROTATED).astype(FLOAT32)
    bases = {BASE: float(of_full.settings["rope_theta"]), WINDOWED_BASE: float(of_windowed.settings["rope_theta"])}
    return bases | {ROPE_FACTORS: divisors}


def _rope_parameters(settings: Settings) -> dict[str, Any]:
    plain, divisors = rotary_from_gguf(without(settings, ROPE_FACTORS), False), np.asarray(settings[ROPE_FACTORS])
    rotated = np.count_nonzero(divisors < UNROTATED / 2)
    if plain["rope_scaling"] or np.any(divisors[:rotated] != divisors[0]):
        raise unimplemented_in_file(ROPE_FACTORS, "unequal divisors, or further scaling")
    of_full = {PARTIAL: int(rotated) / len(divisors), "factor": float(divisors[0]), "rope_theta": plain["rope_theta"]}
    return {
        FULL: {"rope_type": "proportional", **of_full},
        SLIDING: {"rope_type": "default", "rope_theta": float(settings.get(WINDOWED_BASE, 10_000))},
    }


def layers_from_gguf(settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
    """Return the settings of a config.json that the file's lists and tensors imply. The weights' shapes check them."""
    layer_types = [SLIDING if has_window else FULL for has_window in for_each_layer(settings, HAS_WINDOW)]
    if layer_types[-1] != FULL or not _shares_the_same_keys(layer_types, settings[SETTINGS["num_kv_shared_layers"]]):
        raise unimplemented_in_file(HAS_WINDOW, settings[HAS_WINDOW])
    full_size, windowed_size = settings["attention.key_length"], settings[WINDOWED_HEAD_SIZES[0]]
    for key, size in ((ROTATED_FEATURES, full_size), (WINDOWED_HEAD_SIZES[2], windowed_size)):
        if settings.get(key, size) != size:
            raise unimplemented_in_file(key, settings[key])
    heads = dict(zip(layer_types, for_each_layer(settings, KEY_HEADS), strict=True))
    widths = for_each_layer(settings, "feed_forward_length")
    config = {
        "layer_types": layer_types,
        "head_dim": windowed_size,
        "global_head_dim": full_size,
        "num_key_value_heads": heads.get(SLIDING, heads[FULL]),
        "num_global_key_value_heads": heads[FULL],
        "attention_k_eq_v": f"blk.{layer_types.index(FULL)}.attn_v.weight" not in tensor_names,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": settings["vocab_size"],
        "rope_parameters": _rope_parameters(settings),
        "final_logit_softcapping": settings.get("final_logit_softcapping", 30.0) or None,
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensor_names,
    }
    if config["enable_moe_block"]:
        config |= {key: settings[in_file] for key, in_file in EXPERT_SETTINGS.items()}
    return config
