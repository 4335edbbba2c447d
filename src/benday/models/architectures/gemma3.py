"""Gemma 3's text model: Llama with norms around each block, and windows that have their own rotary positions."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.models.architectures.llama import (
    LLAMA_GGUF,
    QK_NORMS_IN_GGUF,
    Llama,
    LlamaAttention,
    LlamaMLP,
    LlamaModel,
    LlamaSettings,
)
from benday.models.gguf.layout import GgufLayout, Settings, unlike_llama_cpp
from benday.models.gguf.windows import layer_types_from_gguf, periodic_layer_types
from benday.models.pretrained.heads import CausalLM
from benday.models.pretrained.layers import TANH_GELUS, Backbone, ZeroCenteredRMSNorm
from benday.models.pretrained.rotary import FULL, SLIDING, layer_type, rotary_settings
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout
from benday.nn.sequences.rope import Rotation


class Gemma3Layer(nn.Module):
    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        self.input_layernorm = settings.norm(settings.hidden_size)
        self.self_attn = LlamaAttention(settings, layer_type)
        self.post_attention_layernorm = settings.norm(settings.hidden_size)
        self.pre_feedforward_layernorm = settings.norm(settings.hidden_size)
        self.mlp = LlamaMLP(settings)
        self.post_feedforward_layernorm = settings.norm(settings.hidden_size)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rope, layout, cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class SoftCappedCausalLM(CausalLM):
    """A causal language model whose logits are squashed by a scaled tanh."""

    def __init__(self, prefix: str, backbone: Backbone, vocab_size: int, cap: float) -> None:
        super().__init__(prefix, backbone, vocab_size)
        self.cap = cap

    def logits(self, hidden: Tensor) -> Tensor:
        return (self.lm_head(hidden) / self.cap).tanh() * self.cap


GEMMA3_GGUF = GgufLayout(
    name="gemma3",
    modules={
        **LLAMA_GGUF.modules,
        **QK_NORMS_IN_GGUF,
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    },
    settings=LLAMA_GGUF.settings,
    norm_offset=1,
)
LOCAL_ROPE_BASE = 10_000  # that of the layers with a window, where a file gives none


class Gemma3(Llama):
    """Builds Gemma 3's text model from a config."""

    model_types: ClassVar = {"gemma3_text": "Gemma3Text"}
    multimodal_types: ClassVar = {"gemma3": "gemma3_text"}
    overflows_float16 = True
    unread_in_multimodal = ("final_logit_softcapping",)
    other_classes: ClassVar = {"Gemma3ForCausalLM": "causal-lm"}
    missing_heads: ClassVar[tuple[HeadKind, ...]] = ("token-classification",)
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256.0,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "use_bidirectional_attention": False,
    }
    activation_key = "hidden_activation"
    gguf: ClassVar = GEMMA3_GGUF
    gguf_activations = TANH_GELUS
    gguf_has_windows = True
    gguf_lacks = ("attention_bias",)
    gguf_interval = 6  # of the layers that see the whole text
    gguf_layers_of_27b = 62  # llama.cpp knows that model by them, and scales its attention in another way

    @property
    def is_causal(self) -> bool:
        return not self.config["use_bidirectional_attention"]

    def layer_type(self, layer: int) -> str:
        return layer_type(self.config, layer, is_other=(layer + 1) % self.config["sliding_window_pattern"])

    def rotary_settings(self, layer_type: str) -> Mapping[str, object]:
        theta = self.config["rope_theta" if layer_type == FULL else "rope_local_base_freq"]
        return rotary_settings(self.config, layer_type, theta, is_scaled=layer_type == FULL)

    def settings(self) -> LlamaSettings:
        """As in transformers, `attn_logit_softcapping` has no say in this architecture."""
        config, settings = self.config, super().settings()
        return replace(
            settings,
            norm=partial(ZeroCenteredRMSNorm, eps=float(config["rms_norm_eps"])),
            attention_scale=config["query_pre_attn_scalar"] ** -0.5,
            window=settings.window if self.is_causal else config["sliding_window"] // 2,
            mlp_bias=False,
            qk_norm=True,
            embedding_scale=math.sqrt(config["hidden_size"]),
        )

    def backbone(self) -> Backbone:
        return LlamaModel(self.settings(), Gemma3Layer)

    def for_causal_lm(self) -> nn.Module:
        if cap := self.config.get("final_logit_softcapping"):
            return SoftCappedCausalLM(self.prefix, self.backbone(), self.config["vocab_size"], cap)
        return super().for_causal_lm()

    @classmethod
    def gguf_attention_scalar(cls, settings: Settings) -> int:
        """Return the `query_pre_attn_scalar` that llama.cpp assumes."""
        share_of_width: int = settings["embedding_length"] // settings["attention.head_count"]
        is_27b = settings["block_count"] == cls.gguf_layers_of_27b
        return share_of_width if is_27b else settings.get("attention.key_length", share_of_width)

    def gguf_settings(self) -> dict[str, Any]:
        config, settings, written = self.config, self.settings(), super().gguf_settings()
        if not self.is_causal:
            raise unlike_llama_cpp("use_bidirectional_attention", True)
        if config["query_pre_attn_scalar"] != self.gguf_attention_scalar(written):
            raise unlike_llama_cpp("query_pre_attn_scalar", config["query_pre_attn_scalar"])
        if SLIDING in settings.layer_types:
            local = settings.rotary[SLIDING].settings
            if settings.layer_types != periodic_layer_types(len(settings.layer_types), self.gguf_interval):
                raise unlike_llama_cpp("layer_types", settings.layer_types)
            if local["rope_type"] != "default":
                raise unlike_llama_cpp("rope_parameters", config["rope_parameters"])
            written["attention.sliding_window"] = config["sliding_window"]
            written["rope.freq_base_swa"] = float(local["rope_theta"])
            if local["rope_theta"] != LOCAL_ROPE_BASE:  # Ollama's own engine has another key for it
                written["rope.local.freq_base"] = float(local["rope_theta"])
        if cap := config.get("final_logit_softcapping"):
            written["final_logit_softcapping"] = float(cap)
        return written

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        layer_types = layer_types_from_gguf(settings, tensor_names, cls.gguf_interval)
        return super().config_from_gguf(settings, tensor_names) | {
            "query_pre_attn_scalar": cls.gguf_attention_scalar(settings),
            "layer_types": layer_types,
            "sliding_window": settings.get("attention.sliding_window") or settings["context_length"],
            "rope_local_base_freq": float(settings.get("rope.freq_base_swa", LOCAL_ROPE_BASE)),
            "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        }
