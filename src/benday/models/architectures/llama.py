"""Llama: RMS normalization, rotary positions, grouped heads and a gated feed-forward layer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from benday import nn
from benday.models.gguf.layout import KEY_HEADS, GgufLayout, Settings, unimplemented_in_file, unlike_llama_cpp
from benday.models.gguf.rotary import rotary_from_gguf, rotary_to_gguf
from benday.models.pretrained.architecture import DecoderOnly
from benday.models.pretrained.layers import (
    Activation,
    Backbone,
    ImageFeatures,
    activation,
    dropout_probability,
    token_embedding,
)
from benday.models.pretrained.rotary import FULL, SLIDING, RotaryEmbedding, rotary_settings
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads
from benday.nn.sequences.rope import NoRotation, Rotation


@dataclass(frozen=True)
class LlamaSettings:
    """What the layers need to know. Llama's relatives change some of these, and share the layers."""

    vocab_size: int
    padding_id: int | None
    hidden_size: int
    intermediate_size: int
    heads: int
    key_value_heads: int
    head_size: int
    activation: Activation
    norm: Callable[[int], nn.Module]  # given the number of features
    attention_scale: float
    attention_dropout: float
    layer_types: list[str]  # for each layer: FULL, SLIDING, or one of a hybrid's own
    rotary: Mapping[str, RotaryEmbedding]  # by layer type
    window: int | None  # how many positions away a sliding layer sees
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    is_causal: bool
    qk_norm: bool = False
    attention_softcap: float = 0
    embedding_scale: float = 1
    unrotated_layers: frozenset[int] = frozenset()  # the numbers of those that have no rotary positions


class RotaryAttention(nn.Module):
    """Attention with rotary positions, grouped heads and a KV cache. A subclass has the linear layers."""

    o_proj: nn.Module

    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        self.heads, self.key_value_heads = settings.heads, settings.key_value_heads
        self.scale, self.dropout = settings.attention_scale, settings.attention_dropout
        self.is_causal, self.softcap = settings.is_causal, settings.attention_softcap
        self.window = settings.window if layer_type == SLIDING else None

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values before their rotation, as [batch, heads, length, features]."""
        raise NotImplementedError

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        return self.o_proj(self.attend(*self.rotated(x, rope, cache), layout))

    def rotated(self, x: Tensor, rope: Rotation, cache: Cache | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rotated queries and keys, and the values. With a cache, those of earlier steps are there too."""
        queries, keys, values = self.project(x)
        queries, keys = rope(queries), rope(keys)
        if cache:
            keys, values = cache.append(keys, values)
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layout: SequenceLayout) -> Tensor:
        """Return the attention of rotated queries to all keys and values, as [batch, length, width]."""
        return layout.attend(
            queries,
            keys,
            values,
            causal=self.is_causal,
            window=self.window,
            scale=self.scale,
            dropout_p=self.dropout if self.training else 0,
            softcap=self.softcap,
        )


class LlamaAttention(RotaryAttention):
    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        super().__init__(settings, layer_type)
        width, head_size = settings.hidden_size, settings.head_size
        self.q_proj = nn.Linear(width, self.heads * head_size, settings.qkv_bias)
        self.k_proj = nn.Linear(width, self.key_value_heads * head_size, settings.qkv_bias)
        self.v_proj = nn.Linear(width, self.key_value_heads * head_size, settings.qkv_bias)
        self.o_proj = nn.Linear(self.heads * head_size, width, settings.output_bias)
        self.q_norm = settings.norm(head_size) if settings.qk_norm else nn.Identity()
        self.k_norm = settings.norm(head_size) if settings.qk_norm else nn.Identity()

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.q_norm(split_heads(self.q_proj(x), self.heads)),
            self.k_norm(split_heads(self.k_proj(x), self.key_value_heads)),
            split_heads(self.v_proj(x), self.key_value_heads),
        )


class LlamaMLP(nn.Module):
    def __init__(self, settings: LlamaSettings) -> None:
        self.gate_proj = nn.Linear(settings.hidden_size, settings.intermediate_size, settings.mlp_bias)
        self.up_proj = nn.Linear(settings.hidden_size, settings.intermediate_size, settings.mlp_bias)
        self.down_proj = nn.Linear(settings.intermediate_size, settings.hidden_size, settings.mlp_bias)
        self.activation = settings.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LlamaLayer(nn.Module):
    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        self.input_layernorm = settings.norm(settings.hidden_size)
        self.self_attn = LlamaAttention(settings, layer_type)
        self.post_attention_layernorm = settings.norm(settings.hidden_size)
        self.mlp = LlamaMLP(settings)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, layout, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class LlamaModel(Backbone):
    def __init__(self, settings: LlamaSettings, layer: Callable[[LlamaSettings, str], nn.Module] = LlamaLayer) -> None:
        self.hidden_size, self.embedding_scale = settings.hidden_size, settings.embedding_scale
        self.layer_types, self.rotary = settings.layer_types, settings.rotary
        self.unrotated_layers = settings.unrotated_layers
        self.embed_tokens = token_embedding(settings.vocab_size, settings.hidden_size, settings.padding_id)
        self.layers = nn.ModuleList(layer(settings, layer_type) for layer_type in settings.layer_types)
        self.norm = settings.norm(settings.hidden_size)

    def forward(
        self, input_ids: Tensor, layout: SequenceLayout, cache: Cache | None = None, images: ImageFeatures | None = None
    ) -> Tensor:
        x = self.embed_tokens(input_ids)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        after_layers: list[Tensor] = []
        if images:
            is_image = images.is_image.unsqueeze(2)
            embeddings, *further = images.features.split(self.hidden_size, -1)
            x = F.where(is_image, embeddings, x)
            after_layers = [F.where(is_image, features, 0) for features in further]
        ropes = {layer_type: rotary.at(layout) for layer_type, rotary in self.rotary.items()}
        for number, layer in enumerate(self.layers):
            rope = NoRotation() if number in self.unrotated_layers else ropes[self.layer_types[number]]
            x = layer(x, rope, layout, cache)
            if number < len(after_layers):
                x = x + after_layers[number]
        return self.norm(x)


LLAMA_GGUF = GgufLayout(
    name="llama",
    modules={
        "model.embed_tokens": "token_embd",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    },
    settings={
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_hidden_layers": "block_count",
        "num_attention_heads": "attention.head_count",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    },
    interleaved=("attn_q", "attn_k"),
)
QK_NORMS_IN_GGUF = {
    "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
}
HEAD_SIZES_IN_GGUF = ("attention.key_length", "attention.value_length", "rope.dimension_count")
#: A window that llama.cpp lacks changes nothing in a context that fits into it. A shorter context than this is no use.
SHORTEST_CONTEXT = 4096


class Llama(DecoderOnly):
    """Builds Llama from a config."""

    model_types: ClassVar = {"llama": "Llama"}
    multimodal_types: ClassVar = {"idefics3": "llama", "smolvlm": "llama"}
    other_classes: ClassVar = {"*ForCausalLM": "causal-lm", "LLaMAForCausalLM": "causal-lm"}
    defaults: ClassVar = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "attention_dropout": 0.0,
        **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), False),
    }
    activation_key = "hidden_act"
    gguf: ClassVar = LLAMA_GGUF
    #: The names of the activation that llama.cpp applies, and whether it has sliding windows for this architecture.
    gguf_activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    gguf_has_windows = False
    #: Which of `attention_bias`, `mlp_bias` and a `head_dim` of its own llama.cpp has no place for.
    gguf_lacks: ClassVar[tuple[str, ...]] = ()

    def max_positions(self) -> int | None:
        """Rotary positions have no end."""
        return None

    @property
    def is_causal(self) -> bool:
        return True

    def layer_type(self, layer: int) -> str:
        return FULL

    def rotary_settings(self, layer_type: str) -> Mapping[str, object]:
        return rotary_settings(self.config, layer_type, self.config["rope_theta"])

    def rotary(self, layer_type: str, head_size: int) -> RotaryEmbedding:
        return RotaryEmbedding(head_size, self.rotary_settings(layer_type), self.config["max_position_embeddings"])

    def settings(self) -> LlamaSettings:
        config = self.config
        config.require("is_causal", True, self.is_causal)
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config.head_size("hidden_size", "num_attention_heads")
        if heads % config.get("num_key_value_heads", heads):
            raise config.refusal("num_key_value_heads")
        layer_types = [self.layer_type(layer) for layer in config.layers(config["num_hidden_layers"])]
        return LlamaSettings(
            vocab_size=config["vocab_size"],
            padding_id=config.get("pad_token_id"),
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            heads=heads,
            key_value_heads=config.get("num_key_value_heads", heads),
            head_size=head_size,
            activation=activation(config[self.activation_key]),
            norm=partial(nn.RMSNorm, eps=float(config["rms_norm_eps"])),
            attention_scale=head_size**-0.5,
            attention_dropout=dropout_probability(config["attention_dropout"]),
            layer_types=layer_types,
            rotary={layer_type: self.rotary(layer_type, head_size) for layer_type in dict.fromkeys(layer_types)},
            window=config["sliding_window"] - 1 if SLIDING in layer_types else None,
            qkv_bias=bool(config["attention_bias"]),
            output_bias=bool(config["attention_bias"]),
            mlp_bias=bool(config["mlp_bias"]),
            is_causal=self.is_causal,
        )

    def backbone(self) -> Backbone:
        return LlamaModel(self.settings())

    def gguf_settings(self) -> dict[str, Any]:
        config, settings = self.config, self.settings()
        if config[self.activation_key] not in self.gguf_activations:
            raise unlike_llama_cpp(self.activation_key, config[self.activation_key])
        is_used = {
            "attention_bias": settings.output_bias,
            "mlp_bias": settings.mlp_bias,
            "head_dim": settings.heads * settings.head_size != settings.hidden_size,
        }
        for key in self.gguf_lacks:
            if is_used[key]:
                raise unlike_llama_cpp(key, config[key])
        written = super().gguf_settings() | dict.fromkeys(HEAD_SIZES_IN_GGUF, settings.head_size)
        written |= {KEY_HEADS: settings.key_value_heads, "vocab_size": settings.vocab_size}
        rotary = self.rotary(FULL, settings.head_size)
        if SLIDING in settings.layer_types and not self.gguf_has_windows:
            window = config["sliding_window"]
            if window < min(SHORTEST_CONTEXT, written["context_length"]):
                raise unlike_llama_cpp("sliding_window", window)
            if settings.rotary[SLIDING].settings != rotary.settings:
                raise unlike_llama_cpp("rope_parameters", config["rope_parameters"])
            written["context_length"] = min(window, written["context_length"])
        return written | self.gguf_rotary(rotary)

    def gguf_rotary(self, rotary: RotaryEmbedding) -> dict[str, Any]:
        """Return the file's settings for the rotary positions of the layers that see the whole text."""
        return rotary_to_gguf(rotary, takes_factors=self.gguf.name == "llama")

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        config = super().config_from_gguf(settings, tensor_names)
        heads = config["num_attention_heads"]
        head_size = settings.get("attention.key_length", config["hidden_size"] // heads)
        if head_size < 1:
            raise unimplemented_in_file("attention.key_length", head_size)
        for key in HEAD_SIZES_IN_GGUF:
            if settings.get(key, head_size) != head_size:
                raise unimplemented_in_file(key, settings[key])
        config |= {"head_dim": head_size, "num_key_value_heads": settings.get(KEY_HEADS, heads)}
        for key, tensor_name in (("attention_bias", "blk.0.attn_output.bias"), ("mlp_bias", "blk.0.ffn_down.bias")):
            if tensor_name in tensor_names:
                config[key] = True
        return config | rotary_from_gguf(settings, takes_factors=cls.gguf.name == "llama")
