"""Rotary positions, with each kind of scaling that transformers has."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.ir.types import Array
from benday.models.pretrained.config import Config, unimplemented
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout
from benday.nn.sequences.rope import Rotation

LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
#: How many frequencies turn with each axis of a position: time, height and width.
SECTIONS = "mrope_section"
#: The settings of each kind, beyond those that all have.
KINDS = {
    "default": (),
    "linear": (),
    "dynamic": (),
    "proportional": (PARTIAL,),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor", "attention_factor"),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}
COMMON = ("type", "rope_type", "rope_theta", "factor", ORIGINAL)
MOST_HEAD_SIZE = 1 << 16


def layer_type(config: Config, layer: int, is_other: object, other: str = SLIDING) -> str:
    """Return `FULL` or the architecture's `other` type, from today's `layer_types`.

    A config without those has older settings, which say whether the layer `is_other`.
    """
    if (listed := config.get("layer_types")) is None:
        return other if is_other else FULL
    if len(listed) <= layer or listed[layer] not in (FULL, other):
        raise config.refusal("layer_types")
    return str(listed[layer])


def rotary_settings(
    config: Config, layer_type: str, theta: float, is_scaled: bool = True, own_keys: Collection[str] = ()
) -> dict[str, Any]:
    """From today's `rope_parameters`, or the older `theta` and `rope_scaling`, which not every layer takes.

    `own_keys` are the further settings that the architecture follows. Most rotate whole heads whatever their config
    says, so even a partial factor must be among those.
    """
    given = config.get("rope_parameters", {})
    given = given.get(layer_type) or {} if set(given) & set(LAYER_TYPES) else given
    settings = {"rope_theta": theta, PARTIAL: config.get(PARTIAL)} | given
    settings |= config.get("rope_scaling", {}) if is_scaled else {}
    settings[ORIGINAL] = config.get(ORIGINAL, settings.get(ORIGINAL) or config["max_position_embeddings"])
    settings = {key: value for key, value in settings.items() if value is not None}
    settings["rope_type"] = kind = settings.get("rope_type", settings.get("type", "default"))
    if kind not in KINDS:
        raise unimplemented(f"config.json has the rope_type {kind!r}")
    for key in settings.keys() - {*COMMON, *KINDS[kind], *own_keys}:
        if key != PARTIAL or settings[key] != 1:
            raise unimplemented(f"config.json has {key} = {settings[key]!r} for rotary positions of the type {kind}")
    return settings


def _slowed_shares(settings: Mapping[str, Any], frequencies: Array) -> Array | float:
    """How far each frequency is from its own value towards that value over the factor."""
    size, turns = 2 * len(frequencies), frequencies * settings[ORIGINAL] / (2 * math.pi)
    if settings["rope_type"] == "llama3":
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        return np.asarray(np.clip((high - turns) / max(high - low, 1e-9), 0, 1))
    if settings["rope_type"] != "yarn":
        return float(settings["rope_type"] in ("linear", "proportional"))
    first, last = (
        size * math.log(settings[ORIGINAL] / (2 * math.pi * count)) / (2 * math.log(settings["rope_theta"]))
        for count in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    first, last = (math.floor(first), math.ceil(last)) if settings.get("truncate", True) else (first, last)
    first, last = max(first, 0), min(last, size - 1)
    return np.asarray(np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1))


def _amplitude(settings: Mapping[str, Any], factor: float) -> float:
    if "attention_factor" in settings or factor <= 1 or settings["rope_type"] not in ("yarn", "longrope"):
        return float(settings.get("attention_factor", 1))
    if settings["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(factor) / math.log(settings[ORIGINAL]))
    own, of_all = settings.get("mscale"), settings.get("mscale_all_dim")
    own, of_all = (own, of_all) if own and of_all else (1, 0)
    return (1 + 0.1 * own * math.log(factor)) / (1 + 0.1 * of_all * math.log(factor))


class RotaryEmbedding:
    """The frequencies of one kind of layer. `at` gives the rotation for a layout's positions."""

    def __init__(self, head_size: int, settings: Mapping[str, Any], max_positions: int, unrotated: int = 0) -> None:
        """`head_size` features of each head are rotated, and `unrotated` more follow them."""
        self.unrotated = unrotated
        if head_size > MOST_HEAD_SIZE:  # its tables are made before any weight could show that the config is wrong
            raise ModelError(f"config.json gives each attention head {head_size:,} features. Fix its head_dim.")
        self.settings, self._head_size, self._max_positions = settings, head_size, max_positions
        self._kind, self._powers = settings["rope_type"], np.arange(0, head_size, 2) / head_size
        is_stretched = self._kind in ("yarn", "longrope")
        self.factor = settings.get("factor", max_positions / settings[ORIGINAL] if is_stretched else 1)
        self._unscaled = float(settings["rope_theta"]) ** -self._powers
        self._scaled = self._unscaled * (1 + _slowed_shares(settings, self._unscaled) * (1 / self.factor - 1))
        self._scaled[int(settings.get(PARTIAL, 1) * head_size // 2) :] = 0

    @classmethod
    def of_leading_features(cls, head_size: int, settings: Mapping[str, Any], max_positions: int) -> "RotaryEmbedding":
        """Return one that rotates the share of each head that the partial factor says, as a head of its own."""
        share, whole = settings.get(PARTIAL, 1), {key: value for key, value in settings.items() if key != PARTIAL}
        if not 0 < (rotated := int(head_size * share)) <= head_size or rotated % 2:
            raise unimplemented(f"config.json has {PARTIAL} = {share!r} for heads of {head_size} features")
        return cls(rotated, whole, max_positions, head_size - rotated)

    @property
    def amplitude(self) -> float:
        """What the rotation multiplies queries and keys by."""
        return _amplitude(self.settings, self.factor)

    @property
    def divisors(self) -> Array:
        """What a scaling that does not depend on the text's length divides each frequency by."""
        return np.asarray(self._unscaled / self._scaled)

    def _frequencies(self, layout: SequenceLayout) -> Tensor | Array:
        settings, lengths = self.settings, layout.row_lengths.reshape(-1, 1, 1, 1, 1)
        if self._kind == "longrope":
            long, short = (self._unscaled / settings[name] for name in ("long_factor", "short_factor"))
            return F.where(lengths > settings[ORIGINAL], long, short)
        if self._kind == "dynamic":
            growth = (lengths / self._max_positions - 1).maximum(0) * self.factor + 1
            stretch: Tensor = growth ** (-self._powers * self._head_size / (self._head_size - 2))
            return stretch * F.tensor(self._scaled)
        return np.asarray(self._scaled)

    def at(self, layout: SequenceLayout) -> Rotation:
        positions = layout.positions.unsqueeze(2)
        if SECTIONS in self.settings:
            positions = layout.axis_positions[..., self._axis_of_each_frequency()]
        return Rotation(positions, self._frequencies(layout), self.amplitude, self.unrotated)

    def _axis_of_each_frequency(self) -> Array:
        """The three axes take the frequencies in turn. Once height or width has had its section, time stands in."""
        turns, axes = np.divmod(np.arange(len(self._powers)), 3)
        return np.where(turns < np.array(self.settings[SECTIONS])[axes], axes, 0)
