"""The settings of rotary positions, as transformers and as llama.cpp have them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from benday.ir.types import FLOAT32
from benday.models.gguf.layout import ROPE_FACTORS, Settings, unimplemented_in_file, unlike_llama_cpp
from benday.models.pretrained.rotary import ORIGINAL, RotaryEmbedding

BASE, KIND, FACTOR = "rope.freq_base", "rope.scaling.type", "rope.scaling.factor"
ROTATED_FEATURES = "rope.dimension_count"
ORIGINAL_LENGTH = "rope.scaling.original_context_length"
#: llama.cpp's YaRN has these values, whatever a file says.
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def rotary_to_gguf(rotary: RotaryEmbedding, takes_factors: bool) -> dict[str, Any]:
    """Return llama.cpp's settings for those frequencies, or refuse them.

    Only an architecture that `takes_factors` reads a divisor for each frequency.
    """
    given = rotary.settings
    kind, settings = given["rope_type"], dict[str, Any]({BASE: float(given["rope_theta"])})
    if kind in ("default", "dynamic"):  # dynamic scaling starts beyond the context length
        return settings
    if kind == "linear":
        return settings | {KIND: "linear", FACTOR: float(rotary.factor)}
    if kind == "yarn":
        is_usual = all(given.get(key, value) == value for key, value in YARN_DEFAULTS.items())
        if is_usual and math.isclose(rotary.amplitude, 1 + 0.1 * math.log(rotary.factor), rel_tol=1e-4):
            return settings | {KIND: "yarn", FACTOR: float(rotary.factor), ORIGINAL_LENGTH: int(given[ORIGINAL])}
    if kind == "llama3" and takes_factors:
        return settings | {ROPE_FACTORS: rotary.divisors.astype(FLOAT32)}
    if kind == "longrope" and takes_factors and given["short_factor"] == given["long_factor"] and rotary.amplitude == 1:
        return settings | {ROPE_FACTORS: np.asarray(given["short_factor"], FLOAT32)}
    raise unlike_llama_cpp("rope_scaling", dict(given))


def rotary_from_gguf(settings: Settings, takes_factors: bool) -> dict[str, Any]:
    """Return the `rope_theta` and `rope_scaling` of a config.json with the file's frequencies."""
    for key in ("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"):
        if settings.get(key, 1) != 1:
            raise unimplemented_in_file(key, settings[key])
    return {"rope_theta": float(settings.get(BASE, 10_000)), "rope_scaling": _scaling_from(settings, takes_factors)}


def _scaling_from(settings: Settings, takes_factors: bool) -> Mapping[str, Any] | None:
    kind, factor = settings.get(KIND, "linear"), float(settings.get(FACTOR) or settings.get("rope.scale_linear") or 1)
    is_scaled = kind != "none" and factor != 1
    if ROPE_FACTORS in settings:
        if is_scaled or not takes_factors:
            raise unimplemented_in_file(ROPE_FACTORS, "a tensor")
        # The file does not say which formula gave the divisors. This kind of scaling takes any.
        divisors = np.asarray(settings[ROPE_FACTORS]).tolist()
        factors = {"short_factor": divisors, "long_factor": divisors, "factor": 1.0, "attention_factor": 1.0}
        return {"rope_type": "longrope", ORIGINAL: settings["context_length"], **factors}
    if kind not in ("none", "linear", "yarn"):
        raise unimplemented_in_file(KIND, kind)
    if not is_scaled:
        return None
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    return {"rope_type": "yarn", "factor": factor, ORIGINAL: settings.get(ORIGINAL_LENGTH, settings["context_length"])}


def rotated_share(settings: Settings, head_size: int) -> float:
    """Return the `partial_rotary_factor` of a file that may rotate only the leading features of each head."""
    rotated: int = settings.get(ROTATED_FEATURES, head_size)
    if int(head_size * (share := rotated / head_size)) != rotated:
        raise unimplemented_in_file(ROTATED_FEATURES, rotated)
    return share


def rope_parameters_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the two keys of `rotary_from_gguf` as one, which is all that newer architectures read."""
    return {"rope_type": "default", "rope_theta": config["rope_theta"], **(config["rope_scaling"] or {})}
