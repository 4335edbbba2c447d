"""Qwen3.5 in a GGUF file.

Several heads of values share a head of keys. transformers has them next to each other. A file has the first one of each
head of keys, then the second one of each, and so on.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benday.ir.types import Array

#: The keys of the file for the sizes of the gated delta rule. Its keys and values have the same size.
DELTA_NET_SETTINGS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
INTERVAL, RECURRENT_LAYERS = "full_attention_interval", "attention.recurrent_layers"
AXIS_SECTIONS, VALUE_WIDTH = "rope.dimension_sections", "ssm.inner_size"


def head_order(config: Mapping[str, Any]) -> Array:
    """Return which of the model's heads of values each of the file's is."""
    return np.arange(config["linear_num_value_heads"]).reshape(config["linear_num_key_heads"], -1).T.reshape(-1)


def value_order(config: Mapping[str, Any]) -> Array:
    size = config["linear_value_head_dim"]
    return np.asarray(head_order(config)[:, None] * size + np.arange(size)).reshape(-1)


def qkv_order(config: Mapping[str, Any]) -> Array:
    first_value = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return np.concatenate([np.arange(first_value), first_value + value_order(config)])


def rotates_all(sections: Sequence[int], frequencies: int) -> bool:
    """Return whether llama.cpp gives each frequency one of the three axes. It leaves any other one unrotated."""
    places = (frequency % max(sum(sections), 1) for frequency in range(frequencies))
    return all(place // 3 < sections[place % 3] for place in places)
