"""Sliding windows as llama.cpp has them: an architecture fixes the interval of the layers that see the whole text."""

from collections.abc import Collection

from benday.models.gguf.layout import Settings, unimplemented_in_file
from benday.models.pretrained.rotary import FULL, SLIDING


def periodic_layer_types(layers: int, interval: int, other: str = SLIDING) -> list[str]:
    """Return layer types in which the last of each `interval` layers is full, and the rest are of the `other` type."""
    return [other if (layer + 1) % interval else FULL for layer in range(layers)]


def layer_types_from_gguf(settings: Settings, tensor_names: Collection[str], interval: int) -> list[str]:
    """Return the layer types that llama.cpp gives a file, or refuse a file that states other ones."""
    layers = settings["block_count"]
    if layers > len(tensor_names):
        raise unimplemented_in_file("block_count", layers)
    has_window = settings.get("attention.sliding_window")
    layer_types = periodic_layer_types(layers, interval) if has_window else [FULL] * layers
    pattern = settings.get("attention.sliding_window_pattern", interval)
    if pattern not in (interval, [layer_type == SLIDING for layer_type in layer_types]):
        raise unimplemented_in_file("attention.sliding_window_pattern", pattern)
    return layer_types
