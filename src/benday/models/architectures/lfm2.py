"""Liquid's LFM2: a hybrid in which most layers mix tokens by a gated short convolution, and the rest by attention."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from benday import nn
from benday.base.sizes import round_up
from benday.models.architectures.llama import LLAMA_GGUF, Llama, LlamaSettings, RotaryAttention
from benday.models.gguf.layout import (
    KEY_HEADS,
    GgufLayout,
    Settings,
    for_each_layer,
    unimplemented_in_file,
    unlike_llama_cpp,
    without,
)
from benday.models.pretrained.config import Config
from benday.models.pretrained.convolution import CausalConv1d
from benday.models.pretrained.layers import Backbone, token_embedding
from benday.models.pretrained.rotary import FULL, RotaryEmbedding, layer_type
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads
from benday.nn.sequences.rope import Rotation

CONVOLUTION = "conv"


class Lfm2ShortConv(nn.Module):
    def __init__(self, width: int, kernel_size: int, bias: bool) -> None:
        self.in_proj = nn.Linear(width, 3 * width, bias)
        self.conv = CausalConv1d(width, kernel_size, bias)
        self.out_proj = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        input_gate, output_gate, x = self.in_proj(layout.without_padding(x)).chunk(3, -1)
        return self.out_proj(output_gate * self.conv(input_gate * x, layout))


class Lfm2Attention(RotaryAttention):
    def __init__(self, settings: LlamaSettings) -> None:
        super().__init__(settings, FULL)
        width, head_size = settings.hidden_size, settings.head_size
        self.q_proj = nn.Linear(width, self.heads * head_size, bias=False)
        self.k_proj = nn.Linear(width, self.key_value_heads * head_size, bias=False)
        self.v_proj = nn.Linear(width, self.key_value_heads * head_size, bias=False)
        self.out_proj = nn.Linear(self.heads * head_size, width, bias=False)
        self.q_layernorm, self.k_layernorm = settings.norm(head_size), settings.norm(head_size)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.q_layernorm(split_heads(self.q_proj(x), self.heads)),
            self.k_layernorm(split_heads(self.k_proj(x), self.key_value_heads)),
            split_heads(self.v_proj(x), self.key_value_heads),
        )

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        return self.out_proj(self.attend(*self.rotated(x, rope, cache), layout))


class Lfm2MLP(nn.Module):
    def __init__(self, settings: LlamaSettings) -> None:
        self.w1 = nn.Linear(settings.hidden_size, settings.intermediate_size, bias=False)
        self.w3 = nn.Linear(settings.hidden_size, settings.intermediate_size, bias=False)
        self.w2 = nn.Linear(settings.intermediate_size, settings.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Lfm2Layer(nn.Module):
    def __init__(self, settings: LlamaSettings, layer_type: str, kernel_size: int, conv_bias: bool) -> None:
        self.is_convolution = layer_type == CONVOLUTION
        self.operator_norm = settings.norm(settings.hidden_size)
        if self.is_convolution:
            self.conv = Lfm2ShortConv(settings.hidden_size, kernel_size, conv_bias)
        else:
            self.self_attn = Lfm2Attention(settings)
        self.ffn_norm = settings.norm(settings.hidden_size)
        self.feed_forward = Lfm2MLP(settings)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        normed = self.operator_norm(x)
        x = x + (self.conv(normed, layout) if self.is_convolution else self.self_attn(normed, rope, layout, cache))
        return x + self.feed_forward(self.ffn_norm(x))


class Lfm2Model(Backbone):
    def __init__(self, settings: LlamaSettings, rotary: RotaryEmbedding, kernel_size: int, conv_bias: bool) -> None:
        self.hidden_size, self.rotary = settings.hidden_size, rotary
        self.embed_tokens = token_embedding(settings.vocab_size, settings.hidden_size, settings.padding_id)
        self.layers = nn.ModuleList(Lfm2Layer(settings, kind, kernel_size, conv_bias) for kind in settings.layer_types)
        self.embedding_norm = settings.norm(settings.hidden_size)

    def forward(self, input_ids: Tensor, layout: SequenceLayout, cache: Cache | None = None) -> Tensor:
        x, rope = self.embed_tokens(input_ids), self.rotary.at(layout)
        for layer in self.layers:
            x = layer(x, rope, layout, cache)
        return self.embedding_norm(x)


def _intermediate_size(config: Config) -> int:
    size: int = config.get("block_ff_dim", config["intermediate_size"])
    if not config["block_auto_adjust_ff_dim"]:
        return size
    size, multiplier = int(2 * size / 3), config["block_ffn_dim_multiplier"]
    return size if multiplier is None else round_up(int(multiplier * size), config["block_multiple_of"])


LFM2_GGUF = GgufLayout(
    name="lfm2",
    modules={
        "model.embed_tokens": "token_embd",
        "model.layers.{}.operator_norm": "blk.{}.attn_norm",
        "model.layers.{}.conv.in_proj": "blk.{}.shortconv.in_proj",
        "model.layers.{}.conv.conv": "blk.{}.shortconv.conv",
        "model.layers.{}.conv.out_proj": "blk.{}.shortconv.out_proj",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.out_proj": "blk.{}.attn_output",
        "model.layers.{}.self_attn.q_layernorm": "blk.{}.attn_q_norm",
        "model.layers.{}.self_attn.k_layernorm": "blk.{}.attn_k_norm",
        "model.layers.{}.ffn_norm": "blk.{}.ffn_norm",
        "model.layers.{}.feed_forward.w1": "blk.{}.ffn_gate",
        "model.layers.{}.feed_forward.w3": "blk.{}.ffn_up",
        "model.layers.{}.feed_forward.w2": "blk.{}.ffn_down",
        "model.embedding_norm": "token_embd_norm",
        "lm_head": "output",
    },
    settings={
        **without(LLAMA_GGUF.settings, "rms_norm_eps"),
        "norm_eps": LLAMA_GGUF.settings["rms_norm_eps"],
        "conv_L_cache": "shortconv.l_cache",
    },
    squeezed={"shortconv.conv": 1},
)


class Lfm2(Llama):
    """Builds LFM2 from a config."""

    model_types: ClassVar = {"lfm2": "Lfm2"}
    other_classes: ClassVar = {}
    missing_heads = ("sequence-classification", "token-classification")
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "rope_theta": 1_000_000.0,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    gguf: ClassVar = LFM2_GGUF
    gguf_lacks = ("head_dim",)

    @classmethod
    def respelled(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in config.items() if key != "tie_embedding"}
        return rest | {"tie_word_embeddings": config["tie_embedding"]} if "tie_embedding" in config else rest

    def layer_type(self, layer: int) -> str:
        is_convolution = layer not in self.config.get("full_attn_idxs", [layer])
        return layer_type(self.config, layer, is_convolution, CONVOLUTION)

    def settings(self) -> LlamaSettings:
        return replace(
            super().settings(),
            intermediate_size=_intermediate_size(self.config),
            norm=partial(nn.RMSNorm, eps=float(self.config["norm_eps"])),
            attention_dropout=0,
            output_bias=False,
            mlp_bias=False,
        )

    def backbone(self) -> Backbone:
        config, settings = self.config, self.settings()
        rotary = self.rotary(FULL, settings.head_size)
        return Lfm2Model(settings, rotary, config["conv_L_cache"], bool(config["conv_bias"]))

    def gguf_settings(self) -> dict[str, Any]:
        """A file marks a layer with a convolution by giving it no heads of keys."""
        if self.config["conv_bias"]:
            raise unlike_llama_cpp("conv_bias", True)
        settings = self.settings()
        heads = [settings.key_value_heads if kind == FULL else 0 for kind in settings.layer_types]
        return super().gguf_settings() | {"feed_forward_length": settings.intermediate_size, KEY_HEADS: heads}

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        if window := settings.get("attention.sliding_window"):
            raise unimplemented_in_file("attention.sliding_window", window)
        heads = for_each_layer(settings, KEY_HEADS)
        config = super().config_from_gguf({**settings, KEY_HEADS: max(heads)}, tensor_names)
        layer_types = [FULL if count else CONVOLUTION for count in heads]
        return config | {"layer_types": layer_types, "block_auto_adjust_ff_dim": False}
