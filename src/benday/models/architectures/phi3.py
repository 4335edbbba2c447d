"""Phi-3 and Phi-4: Mistral with one matrix for queries, keys and values, and one for the gate and the up projection.

Rotary positions may turn only the first part of each head.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from benday import nn
from benday.models.architectures.llama import LLAMA_GGUF, Llama, LlamaModel, LlamaSettings, RotaryAttention
from benday.models.gguf.layout import GgufLayout, Settings, unimplemented_in_file, without
from benday.models.gguf.rotary import ROTATED_FEATURES, rotated_share
from benday.models.pretrained.config import unimplemented
from benday.models.pretrained.layers import Backbone, dropout
from benday.models.pretrained.rotary import FULL, ORIGINAL, PARTIAL, SLIDING, RotaryEmbedding, rotary_settings
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads
from benday.nn.sequences.rope import Rotation


class Phi3Attention(RotaryAttention):
    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        super().__init__(settings, layer_type)
        self.head_counts = self.heads, self.key_value_heads, self.key_value_heads
        self.widths = [heads * settings.head_size for heads in self.head_counts]
        self.qkv_proj = nn.Linear(settings.hidden_size, sum(self.widths), bias=False)
        self.o_proj = nn.Linear(self.widths[0], settings.hidden_size, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = map(split_heads, self.qkv_proj(x).split(self.widths, -1), self.head_counts)
        return queries, keys, values


class Phi3MLP(nn.Module):
    def __init__(self, settings: LlamaSettings) -> None:
        self.gate_up_proj = nn.Linear(settings.hidden_size, 2 * settings.intermediate_size, bias=False)
        self.down_proj = nn.Linear(settings.intermediate_size, settings.hidden_size, bias=False)
        self.activation = settings.activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(self.activation(gate) * up)


class Phi3Layer(nn.Module):
    def __init__(self, settings: LlamaSettings, layer_type: str, residual_dropout: float) -> None:
        self.input_layernorm = settings.norm(settings.hidden_size)
        self.self_attn = Phi3Attention(settings, layer_type)
        self.resid_attn_dropout = dropout(residual_dropout)
        self.post_attention_layernorm = settings.norm(settings.hidden_size)
        self.mlp = Phi3MLP(settings)
        self.resid_mlp_dropout = dropout(residual_dropout)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.resid_attn_dropout(self.self_attn(self.input_layernorm(x), rope, layout, cache))
        return x + self.resid_mlp_dropout(self.mlp(self.post_attention_layernorm(x)))


PHI3_GGUF = GgufLayout(
    name="phi3",
    modules={
        "model.embed_tokens": "token_embd",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    },
    settings=LLAMA_GGUF.settings,
)


class Phi3(Llama):
    """Builds Phi-3 and Phi-4 from a config. As in transformers, `embd_pdrop` has no effect."""

    model_types: ClassVar = {"phi3": "Phi3"}
    other_classes: ClassVar = {}
    own_code = ("modeling_phi3",)
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        ORIGINAL: 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
        "resid_pdrop": 0.0,
        "sliding_window": None,
    }
    gguf: ClassVar = PHI3_GGUF
    gguf_lacks = ("head_dim",)

    def layer_type(self, layer: int) -> str:
        return SLIDING if self.config["sliding_window"] else FULL

    def rotary_settings(self, layer_type: str) -> Mapping[str, Any]:
        settings = rotary_settings(self.config, layer_type, self.config["rope_theta"], own_keys=[PARTIAL])
        if settings["rope_type"] not in ("default", "longrope"):  # in old configs of Phi-3, "yarn" meant LongRoPE
            raise unimplemented(f"config.json has the rope_type {settings['rope_type']!r} for Phi-3")
        return settings

    def rotary(self, layer_type: str, head_size: int) -> RotaryEmbedding:
        settings, max_positions = self.rotary_settings(layer_type), self.config["max_position_embeddings"]
        return RotaryEmbedding.of_leading_features(head_size, settings, max_positions)

    def settings(self) -> LlamaSettings:
        return replace(super().settings(), qkv_bias=False, output_bias=False, mlp_bias=False)

    def backbone(self) -> Backbone:
        return LlamaModel(self.settings(), partial(Phi3Layer, residual_dropout=self.config["resid_pdrop"]))

    def gguf_settings(self) -> dict[str, Any]:
        head_size = self.settings().head_size
        return super().gguf_settings() | {ROTATED_FEATURES: head_size - self.rotary(FULL, head_size).unrotated}

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        config = super().config_from_gguf(without(settings, ROTATED_FEATURES), tensor_names)
        if config["rope_scaling"]:
            raise unimplemented_in_file("rope.scaling.type", config["rope_scaling"]["rope_type"])
        return config | {PARTIAL: rotated_share(settings, config["head_dim"])}
