"""Gemma 4's text model.

Beyond Gemma 3, each layer may get a small embedding of the token for itself, the last layers may read earlier layers'
keys and values, heads differ in size by the type of layer, and a mixture of experts may stand beside each MLP.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from benday import nn
from benday.models.architectures.gemma3 import GEMMA3_GGUF, SoftCappedCausalLM
from benday.models.architectures.llama import HEAD_SIZES_IN_GGUF, Llama, LlamaMLP, LlamaSettings, RotaryAttention
from benday.models.gguf import gemma4 as in_gguf
from benday.models.gguf.layout import KEY_HEADS, GgufLayout, Settings, experts_in_gguf, unlike_llama_cpp
from benday.models.pretrained.expert_files import ExpertFiles
from benday.models.pretrained.experts import ExpertSettings
from benday.models.pretrained.layers import TANH_GELUS, Backbone, token_embedding
from benday.models.pretrained.rotary import FULL, PARTIAL, SLIDING, RotaryEmbedding, layer_type, rotary_settings
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.layers.experts import Router, Routing
from benday.nn.layers.linear import KeptLinear
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads
from benday.nn.sequences.rope import Rotation

#: By the type of layer: the keys and values of the last one that has its own.
SharedKeys = dict[str, tuple[Tensor, Tensor]]
USUAL_ROTARY = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", PARTIAL: 0.25, "rope_theta": 1_000_000.0},
}


@dataclass(frozen=True)
class Gemma4LayerSettings:
    """What one layer needs to know."""

    sizes: LlamaSettings  # with its own head size, heads of keys and width of the MLP
    layer_type: str
    has_own_keys: bool
    has_own_values: bool  # or else they are made from the keys
    norm_epsilon: float
    input_size: int  # of its own embedding, or zero
    experts: ExpertSettings | None


class Gemma4Attention(RotaryAttention):
    def __init__(self, settings: Gemma4LayerSettings) -> None:
        super().__init__(sizes := settings.sizes, settings.layer_type)
        self.settings, key_width = settings, self.key_value_heads * sizes.head_size
        self.q_proj = nn.Linear(sizes.hidden_size, self.heads * sizes.head_size, sizes.qkv_bias)
        self.q_norm = sizes.norm(sizes.head_size)
        if settings.has_own_keys:
            self.k_proj = nn.Linear(sizes.hidden_size, key_width, sizes.qkv_bias)
            self.k_norm = sizes.norm(sizes.head_size)
        if settings.has_own_keys and settings.has_own_values:
            self.v_proj = nn.Linear(sizes.hidden_size, key_width, sizes.qkv_bias)
        self.o_proj = nn.Linear(self.heads * sizes.head_size, sizes.hidden_size, sizes.output_bias)

    def forward(  # type: ignore[override]
        self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None, shared: SharedKeys
    ) -> Tensor:
        settings, queries = self.settings, rope(self.q_norm(split_heads(self.q_proj(x), self.heads)))
        if settings.has_own_keys:
            keys = values = split_heads(self.k_proj(x), self.key_value_heads)
            if settings.has_own_values:
                values = split_heads(self.v_proj(x), self.key_value_heads)
            keys = rope(self.k_norm(keys))
            values = F.rms_norm(values, [settings.sizes.head_size], eps=settings.norm_epsilon)
            shared[settings.layer_type] = cache.append(keys, values) if cache else (keys, values)
        return self.o_proj(self.attend(queries, *shared[settings.layer_type], layout))


class Gemma4Router(nn.Module):
    def __init__(self, experts: ExpertSettings, norm_epsilon: float) -> None:
        self.width, self.per_token, self.norm_epsilon = experts.hidden_size, experts.per_token, norm_epsilon
        self.scale = nn.Parameter.empty(self.width)
        self.proj = Router(self.width, experts.count)
        self.per_expert_scale = nn.Parameter.empty(experts.count)

    def route(self, x: Tensor) -> tuple[Routing, Tensor]:
        """Return each token's experts, and their weights."""
        normed = F.rms_norm(x, [self.width], self.scale * self.width**-0.5, self.norm_epsilon)
        routing = Routing(self.proj(normed), self.per_token)
        return routing, routing.weights(normalize=True) * self.per_expert_scale[routing.experts]


class Gemma4Layer(nn.Module):
    def __init__(self, settings: Gemma4LayerSettings) -> None:
        self.settings, width = settings, settings.sizes.hidden_size
        norm = partial(settings.sizes.norm, width)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.self_attn = Gemma4Attention(settings)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        self.mlp = LlamaMLP(settings.sizes)
        if settings.experts:
            self.router = Gemma4Router(settings.experts, settings.norm_epsilon)
            self.experts = settings.experts.experts()
            self.post_feedforward_layernorm_1 = norm()
            self.pre_feedforward_layernorm_2, self.post_feedforward_layernorm_2 = norm(), norm()
        if settings.input_size:
            self.per_layer_input_gate = nn.Linear(width, settings.input_size, bias=False)
            self.per_layer_projection = nn.Linear(settings.input_size, width, bias=False)
            self.post_per_layer_input_norm = norm()
        self.layer_scalar = nn.Buffer.empty(1)

    def forward(
        self,
        x: Tensor,
        own_input: Tensor | None,
        rope: Rotation,
        layout: SequenceLayout,
        cache: Cache | None,
        shared: SharedKeys,
    ) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rope, layout, cache, shared))
        change = self.mlp(self.pre_feedforward_layernorm(x))
        if self.settings.experts:
            of_experts = self.experts(self.pre_feedforward_layernorm_2(x), *self.router.route(x))
            change = self.post_feedforward_layernorm_1(change) + self.post_feedforward_layernorm_2(of_experts)
        x = x + self.post_feedforward_layernorm(change)
        if own_input is not None:
            gated = self.settings.sizes.activation(self.per_layer_input_gate(x)) * own_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar


class Gemma4Model(Backbone):
    def __init__(self, sizes: LlamaSettings, layers: Sequence[Gemma4LayerSettings], input_vocab_size: int) -> None:
        self.hidden_size, self.layer_types, self.rotary = sizes.hidden_size, sizes.layer_types, sizes.rotary
        self.embed_tokens = token_embedding(sizes.vocab_size, sizes.hidden_size, sizes.padding_id)
        self.input_size = layers[0].input_size
        if width := len(layers) * self.input_size:
            self.embed_tokens_per_layer = token_embedding(input_vocab_size, width, sizes.padding_id)
            self.per_layer_model_projection = KeptLinear(sizes.hidden_size, width, bias=False)
            self.per_layer_projection_norm = sizes.norm(self.input_size)
        self.layers = nn.ModuleList(map(Gemma4Layer, layers))
        self.norm = sizes.norm(sizes.hidden_size)

    def per_layer_inputs(self, input_ids: Tensor, embedded: Tensor) -> Sequence[Tensor | None]:
        """Return each layer's own embedding of the tokens, which mixes a looked-up one with a projected one."""
        if not self.input_size:
            return [None] * len(self.layers)
        by_layer = len(self.layers), self.input_size
        projected = (self.per_layer_model_projection(embedded) * self.hidden_size**-0.5).unflatten(-1, by_layer)
        looked_up = self.embed_tokens_per_layer(input_ids).unflatten(-1, by_layer) * math.sqrt(self.input_size)
        return ((self.per_layer_projection_norm(projected) + looked_up) * math.sqrt(0.5)).unbind(2)

    def forward(self, input_ids: Tensor, layout: SequenceLayout, cache: Cache | None = None) -> Tensor:
        x = self.embed_tokens(input_ids) * math.sqrt(self.hidden_size)
        ropes = {layer_type: rotary.at(layout) for layer_type, rotary in self.rotary.items()}
        shared: SharedKeys = {}
        for layer, kind, own_input in zip(
            self.layers, self.layer_types, self.per_layer_inputs(input_ids, x), strict=True
        ):
            x = layer(x, own_input, ropes[kind], layout, cache, shared)
        return self.norm(x)


GEMMA4_GGUF = GgufLayout(
    name="gemma4",
    modules={
        **GEMMA3_GGUF.modules,
        **experts_in_gguf("model.layers.{}", "router.proj"),
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "model.layers.{}.per_layer_input_gate": "blk.{}.inp_gate",
        "model.layers.{}.per_layer_projection": "blk.{}.proj",
        "model.layers.{}.post_per_layer_input_norm": "blk.{}.post_norm",
        "model.layers.{}.pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
        "model.layers.{}.post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
        "model.layers.{}.post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
    },
    weights={
        "model.layers.{}.layer_scalar": "blk.{}.layer_output_scale.weight",
        "model.layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
        "model.layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    },
    settings={**GEMMA3_GGUF.settings, **in_gguf.SETTINGS},
    other_settings=(*in_gguf.WINDOWED_HEAD_SIZES, *in_gguf.EXPERT_SETTINGS.values()),
    joins_experts=True,
    without_adapters=("per_layer_model_proj",),
)


class Gemma4(Llama):
    """Builds Gemma 4's text model from a config."""

    model_types: ClassVar = {"gemma4_text": "Gemma4Text"}
    multimodal_types: ClassVar = {"gemma4": "gemma4_text"}
    other_classes: ClassVar = {"Gemma4ForCausalLM": "causal-lm"}
    overflows_float16 = True
    missing_heads = ("sequence-classification", "token-classification")
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "per_layer_config": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "rope_parameters": USUAL_ROTARY,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        **dict.fromkeys(("attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp"), False),
    }
    activation_key = "hidden_activation"
    expert_files = ExpertFiles()
    #: The files have them for the layers that read other layers' keys and values too.
    spare_weights = r"self_attn\.(k_proj|v_proj|k_norm)\.weight$"
    gguf: ClassVar = GEMMA4_GGUF
    gguf_activations = TANH_GELUS
    gguf_has_windows = True
    gguf_lacks = ("attention_bias",)

    @property
    def is_causal(self) -> bool:
        return bool(self.config.get("use_bidirectional_attention") != "all")

    def layer_type(self, layer: int) -> str:
        """As in transformers, the last layer sees the whole text whatever the config says."""
        is_last = layer == self.config["num_hidden_layers"] - 1
        return FULL if is_last else layer_type(self.config, layer, is_other=(layer + 1) % 6)

    def rotary_settings(self, layer_type: str) -> Mapping[str, Any]:
        if layer_type not in self.config.get("rope_parameters", {}):
            raise self.config.refusal("rope_parameters")
        return rotary_settings(self.config, layer_type, self.config["rope_theta"], is_scaled=False)

    def rotary(self, layer_type: str, head_size: int) -> RotaryEmbedding:
        return super().rotary(layer_type, self.heads_of(layer_type)["head_dim"])

    def heads_of(self, layer_type: str) -> dict[str, int]:
        """Return the `head_dim` and the `num_key_value_heads` of the layers of one type."""
        config = self.config
        usual = {key: config[key] for key in ("head_dim", "num_key_value_heads")}
        if (by_layer := config.get("per_layer_config")) is None:
            heads = config.get("num_global_key_value_heads") if config["attention_k_eq_v"] else None
            of_full = {
                "head_dim": config["global_head_dim"],
                "num_key_value_heads": heads or config["num_key_value_heads"],
            }
            return of_full if layer_type == FULL else usual
        changes = {int(layer): change for layer, change in by_layer.items()}
        layers = (layer for layer in config.layers(config["num_hidden_layers"]) if self.layer_type(layer) == layer_type)
        first, *others = [usual | changes.get(layer, {}) for layer in layers] or [usual]
        if first.keys() != usual.keys() or any(other != first for other in others):
            raise config.refusal("per_layer_config")
        return dict(first)

    def settings(self) -> LlamaSettings:
        settings = super().settings()
        window = settings.window if self.is_causal else self.config["sliding_window"] // 2
        return replace(settings, attention_scale=1, window=window, mlp_bias=False)

    def expert_settings(self, sizes: LlamaSettings) -> ExpertSettings | None:
        config = self.config
        if not config["enable_moe_block"]:
            return None
        count, per_token, width = config["num_experts"], config["top_k_experts"], config["moe_intermediate_size"]
        return ExpertSettings(count, per_token, sizes.hidden_size, width, sizes.activation)

    def layer_settings(self) -> list[Gemma4LayerSettings]:
        config, sizes = self.config, self.settings()
        with_own_keys = config["num_hidden_layers"] - config["num_kv_shared_layers"]
        if set(sizes.layer_types[: max(with_own_keys, 0)]) != set(sizes.layer_types):
            raise config.refusal("num_kv_shared_layers")
        heads, layers = {kind: self.heads_of(kind) for kind in set(sizes.layer_types)}, []
        for number, kind in enumerate(sizes.layer_types):
            is_wide = config["use_double_wide_mlp"] and number >= with_own_keys
            own_sizes = replace(
                sizes,
                head_size=heads[kind]["head_dim"],
                key_value_heads=heads[kind]["num_key_value_heads"],
                intermediate_size=sizes.intermediate_size * (2 if is_wide else 1),
            )
            settings = Gemma4LayerSettings(
                sizes=own_sizes,
                layer_type=kind,
                has_own_keys=number < with_own_keys,
                has_own_values=kind == SLIDING or not config["attention_k_eq_v"],
                norm_epsilon=float(config["rms_norm_eps"]),
                input_size=config.get("hidden_size_per_layer_input", 0),
                experts=self.expert_settings(sizes),
            )
            layers.append(settings)
        return layers

    def backbone(self) -> Backbone:
        return Gemma4Model(self.settings(), self.layer_settings(), self.config["vocab_size_per_layer_input"])

    def for_causal_lm(self) -> nn.Module:
        if cap := self.config.get("final_logit_softcapping"):
            return SoftCappedCausalLM(self.prefix, self.backbone(), self.config["vocab_size"], cap)
        return super().for_causal_lm()

    def gguf_rotary(self, rotary: RotaryEmbedding) -> dict[str, Any]:
        return in_gguf.rotary_to_gguf(rotary, self.rotary(SLIDING, self.config["head_dim"]))

    def gguf_settings(self) -> dict[str, Any]:
        config, layers = self.config, self.layer_settings()
        if not self.is_causal:
            raise unlike_llama_cpp("use_bidirectional_attention", "all")
        if layers[0].input_size and config["vocab_size_per_layer_input"] != config["vocab_size"]:
            raise unlike_llama_cpp("vocab_size_per_layer_input", config["vocab_size_per_layer_input"])
        in_gguf.check_shared_keys([layer.layer_type for layer in layers], config["num_kv_shared_layers"])
        written = super().gguf_settings() | {
            **dict.fromkeys(HEAD_SIZES_IN_GGUF, self.heads_of(FULL)["head_dim"]),
            **dict.fromkeys(in_gguf.WINDOWED_HEAD_SIZES, self.heads_of(SLIDING)["head_dim"]),
            KEY_HEADS: [layer.sizes.key_value_heads for layer in layers],
            in_gguf.HAS_WINDOW: [layer.layer_type == SLIDING for layer in layers],
            "feed_forward_length": [layer.sizes.intermediate_size for layer in layers],
            "embedding_length_per_layer_input": layers[0].input_size,
            "final_logit_softcapping": float(config.get("final_logit_softcapping", 0)),
        }
        if config["enable_moe_block"]:
            written |= {in_file: config[key] for key, in_file in in_gguf.EXPERT_SETTINGS.items()}
        return written

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        config = {key: settings[in_file] for key, in_file in cls.gguf.settings.items()}
        return config | in_gguf.layers_from_gguf(settings, tensor_names)
