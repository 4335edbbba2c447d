"""OLMo 2 and 3: Llama with its norms after each block, and with norms over all heads' queries and keys together.

OLMo 3 adds a sliding window in three of every four layers.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from benday import nn
from benday.models.architectures.llama import (
    LLAMA_GGUF,
    QK_NORMS_IN_GGUF,
    Llama,
    LlamaAttention,
    LlamaMLP,
    LlamaModel,
    LlamaSettings,
)
from benday.models.gguf.layout import GgufLayout, Settings, unimplemented_in_file, unlike_llama_cpp
from benday.models.gguf.windows import layer_types_from_gguf, periodic_layer_types
from benday.models.pretrained.layers import Backbone
from benday.models.pretrained.rotary import FULL, SLIDING, layer_type, rotary_settings
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads
from benday.nn.sequences.rope import Rotation

#: In OLMo 3, every so many layers, one sees the whole text.
FULL_LAYER_INTERVAL = 4


class OlmoAttention(LlamaAttention):
    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        super().__init__(settings, layer_type)
        self.q_norm = settings.norm(settings.heads * settings.head_size)
        self.k_norm = settings.norm(settings.key_value_heads * settings.head_size)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            split_heads(self.q_norm(self.q_proj(x)), self.heads),
            split_heads(self.k_norm(self.k_proj(x)), self.key_value_heads),
            split_heads(self.v_proj(x), self.key_value_heads),
        )


class OlmoLayer(nn.Module):
    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        self.self_attn = OlmoAttention(settings, layer_type)
        self.post_attention_layernorm = settings.norm(settings.hidden_size)
        self.mlp = LlamaMLP(settings)
        self.post_feedforward_layernorm = settings.norm(settings.hidden_size)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(x, rope, layout, cache))
        return x + self.post_feedforward_layernorm(self.mlp(x))


#: llama.cpp has one architecture for both.
OLMO_GGUF = GgufLayout(
    name="olmo2",
    modules={
        **{module: name for module, name in LLAMA_GGUF.modules.items() if not module.endswith("_layernorm")},
        **QK_NORMS_IN_GGUF,
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    },
    settings=LLAMA_GGUF.settings,
)


class Olmo2(Llama):
    """Builds OLMo 2 from a config."""

    model_types: ClassVar = {"olmo2": "Olmo2"}
    other_classes: ClassVar = {}
    missing_heads = ("token-classification",)
    defaults: ClassVar = {**Llama.defaults, "vocab_size": 50304, "rms_norm_eps": 1e-5, "pad_token_id": 1}
    gguf: ClassVar = OLMO_GGUF
    gguf_lacks = ("attention_bias", "head_dim")

    def settings(self) -> LlamaSettings:
        return replace(super().settings(), mlp_bias=False)

    def backbone(self) -> Backbone:
        return LlamaModel(self.settings(), OlmoLayer)

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        """Return OLMo 3's config for a file that has a window."""
        config = super().config_from_gguf(settings, tensor_names)
        if not (window := settings.get("attention.sliding_window")):
            return config
        layer_types = layer_types_from_gguf(settings, tensor_names, FULL_LAYER_INTERVAL)
        unscaled = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
        if settings.get("rope.freq_base_swa", unscaled["rope_theta"]) != unscaled["rope_theta"]:
            raise unimplemented_in_file("rope.freq_base_swa", settings["rope.freq_base_swa"])
        rope = {FULL: unscaled | dict(config.pop("rope_scaling") or {}), SLIDING: unscaled}
        own = {"model_type": "olmo3", "sliding_window": window, "layer_types": layer_types, "rope_parameters": rope}
        return config | own


class Olmo3(Olmo2):
    """Builds OLMo 3 from a config."""

    model_types: ClassVar = {"olmo3": "Olmo3"}
    defaults: ClassVar = {**Olmo2.defaults, "rope_theta": 500_000.0, "sliding_window": 4096}
    gguf: ClassVar = OLMO_GGUF
    gguf_has_windows = True

    def layer_type(self, layer: int) -> str:
        return layer_type(self.config, layer, is_other=(layer + 1) % FULL_LAYER_INTERVAL)

    def rotary_settings(self, layer_type: str) -> Mapping[str, object]:
        """As in transformers, the older `rope_theta` and `rope_scaling` apply to the full layers alone."""
        theta = self.config["rope_theta"] if layer_type == FULL else self.defaults["rope_theta"]
        return rotary_settings(self.config, layer_type, theta, is_scaled=layer_type == FULL)

    def gguf_settings(self) -> dict[str, Any]:
        layer_types, written = self.settings().layer_types, super().gguf_settings()
        if SLIDING not in layer_types:
            return written
        if layer_types != periodic_layer_types(len(layer_types), FULL_LAYER_INTERVAL):
            raise unlike_llama_cpp("layer_types", layer_types)
        local = self.rotary_settings(SLIDING)
        if local["rope_type"] != "default" or local["rope_theta"] != self.rotary_settings(FULL)["rope_theta"]:
            raise unlike_llama_cpp("rope_parameters", {SLIDING: dict(local)})
        return written | {"attention.sliding_window": self.config["sliding_window"]}
