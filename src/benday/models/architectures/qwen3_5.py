"""Qwen3.5's text model: a hybrid in which most layers mix tokens by the gated delta rule, and the rest by attention."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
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
from benday.models.gguf import qwen3_5 as in_gguf
from benday.models.gguf.layout import (
    DRAFT_LAYERS,
    KEY_HEADS,
    GgufLayout,
    Settings,
    for_each_layer,
    unimplemented_in_file,
    unlike_llama_cpp,
    without,
)
from benday.models.gguf.rotary import ROTATED_FEATURES, rope_parameters_in, rotated_share
from benday.models.gguf.windows import periodic_layer_types
from benday.models.pretrained.config import unimplemented
from benday.models.pretrained.convolution import CausalConv1d
from benday.models.pretrained.layers import ZeroCenteredRMSNorm
from benday.models.pretrained.rotary import FULL, PARTIAL, SECTIONS, RotaryEmbedding, layer_type, rotary_settings
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import DeltaRuleInputs, SequenceLayout, split_heads
from benday.nn.sequences.rope import Rotation

LINEAR = "linear_attention"
#: It is added to the squared length of each query and key before they are divided by their length.
LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class DeltaNetSettings:
    """The sizes of a layer with the gated delta rule."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int
    norm_epsilon: float


def _with_length(x: Tensor, length: float) -> Tensor:
    """Scale each vector along the last axis to that Euclidean length."""
    features = int(x.shape[-1])
    return F.rms_norm(x, [features], F.full([features], length * features**-0.5), LENGTH_EPSILON / features)


class GatedDeltaNet(nn.Module):
    def __init__(self, settings: LlamaSettings, sizes: DeltaNetSettings) -> None:
        self.sizes, self.activation = sizes, settings.activation
        key_width, value_width = sizes.key_heads * sizes.key_size, sizes.value_heads * sizes.value_size
        self.widths = [key_width, key_width, value_width]
        self.in_proj_qkv = nn.Linear(settings.hidden_size, sum(self.widths), bias=False)
        self.conv1d = CausalConv1d(sum(self.widths), sizes.kernel_size, bias=False)
        self.in_proj_a = nn.Linear(settings.hidden_size, sizes.value_heads, bias=False)
        self.dt_bias, self.A_log = nn.Parameter.empty(sizes.value_heads), nn.Parameter.empty(sizes.value_heads)
        self.in_proj_b = nn.Linear(settings.hidden_size, sizes.value_heads, bias=False)
        self.norm = nn.RMSNorm(sizes.value_size, sizes.norm_epsilon)
        self.in_proj_z = nn.Linear(settings.hidden_size, value_width, bias=False)
        self.out_proj = nn.Linear(value_width, settings.hidden_size, bias=False)

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        x, sizes = layout.without_padding(x), self.sizes
        queries, keys, values = self.activation(self.conv1d(self.in_proj_qkv(x), layout)).split(self.widths, -1)
        inputs = DeltaRuleInputs(
            queries=_with_length(queries.unflatten(-1, (sizes.key_heads, -1)), sizes.key_size**-0.5),
            keys=_with_length(keys.unflatten(-1, (sizes.key_heads, -1)), 1),
            values=values.unflatten(-1, (sizes.value_heads, -1)),
            log_decays=-self.A_log.exp() * F.softplus(self.in_proj_a(x) + self.dt_bias),
            betas=self.in_proj_b(x).sigmoid(),
        )
        mixed = self.norm(layout.gated_delta_rule(inputs)).flatten(2)
        return self.out_proj(mixed * F.silu(self.in_proj_z(x)))


class GatedAttention(LlamaAttention):
    """Each head of `q_proj` has its queries, and then a gate on the head's result."""

    def __init__(self, settings: LlamaSettings, layer_type: str) -> None:
        super().__init__(settings, layer_type)
        self.q_proj = nn.Linear(settings.hidden_size, 2 * self.heads * settings.head_size, settings.qkv_bias)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        queries, gates = self.q_proj(x).unflatten(-1, (self.heads, -1)).chunk(2, -1)
        queries = rope(self.q_norm(queries.transpose(1, 2)))
        keys = rope(self.k_norm(split_heads(self.k_proj(x), self.key_value_heads)))
        values = split_heads(self.v_proj(x), self.key_value_heads)
        if cache:
            keys, values = cache.append(keys, values)
        mixed = self.attend(queries, keys, values, layout).unflatten(-1, (self.heads, -1))
        return self.o_proj((mixed * gates.sigmoid()).flatten(2))


class Qwen3_5Layer(nn.Module):
    def __init__(self, settings: LlamaSettings, layer_type: str, sizes: DeltaNetSettings) -> None:
        self.is_linear = layer_type == LINEAR
        self.input_layernorm = settings.norm(settings.hidden_size)
        if self.is_linear:
            self.linear_attn = GatedDeltaNet(settings, sizes)
        else:
            self.self_attn = GatedAttention(settings, layer_type)
        self.post_attention_layernorm = settings.norm(settings.hidden_size)
        self.mlp = LlamaMLP(settings)

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        normed = self.input_layernorm(x)
        x = x + (self.linear_attn(normed, layout) if self.is_linear else self.self_attn(normed, rope, layout, cache))
        return x + self.mlp(self.post_attention_layernorm(x))


QWEN3_5_GGUF = GgufLayout(
    name="qwen35",
    modules={
        **LLAMA_GGUF.modules,
        **QK_NORMS_IN_GGUF,
        "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "model.layers.{}.linear_attn.in_proj_qkv": "blk.{}.attn_qkv",
        "model.layers.{}.linear_attn.in_proj_z": "blk.{}.attn_gate",
        "model.layers.{}.linear_attn.in_proj_a": "blk.{}.ssm_alpha",
        "model.layers.{}.linear_attn.in_proj_b": "blk.{}.ssm_beta",
        "model.layers.{}.linear_attn.conv1d": "blk.{}.ssm_conv1d",
        "model.layers.{}.linear_attn.norm": "blk.{}.ssm_norm",
        "model.layers.{}.linear_attn.out_proj": "blk.{}.ssm_out",
    },
    weights={
        "model.layers.{}.linear_attn.A_log": "blk.{}.ssm_a",
        "model.layers.{}.linear_attn.dt_bias": "blk.{}.ssm_dt.bias",
    },
    settings={**LLAMA_GGUF.settings, **in_gguf.DELTA_NET_SETTINGS},
    other_settings=(
        in_gguf.INTERVAL,
        in_gguf.RECURRENT_LAYERS,
        in_gguf.AXIS_SECTIONS,
        in_gguf.VALUE_WIDTH,
        DRAFT_LAYERS,
    ),
    norm_offset=1,
    plain_norms=("ssm_norm",),
    row_orders={
        **dict.fromkeys(("attn_qkv", "ssm_conv1d"), in_gguf.qkv_order),
        **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), in_gguf.head_order),
        "attn_gate": in_gguf.value_order,
    },
    column_orders={"ssm_out": in_gguf.value_order},
    squeezed={"ssm_conv1d": 1},
    negative_exponentials=("ssm_a",),
)


class Qwen3_5(Llama):
    """Builds Qwen3.5's text model from a config."""

    model_types: ClassVar = {"qwen3_5_text": "Qwen3_5Text"}
    multimodal_types: ClassVar = {"qwen3_5": "qwen3_5_text"}
    other_classes: ClassVar = {"Qwen3_5ForCausalLM": "causal-lm"}
    missing_heads: ClassVar[tuple[HeadKind, ...]] = ("token-classification",)
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 248_320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        PARTIAL: 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    gguf: ClassVar = QWEN3_5_GGUF
    gguf_lacks = ("attention_bias",)

    def layer_type(self, layer: int) -> str:
        return layer_type(self.config, layer, (layer + 1) % self.config["full_attention_interval"], LINEAR)

    def rotary_settings(self, layer_type: str) -> Mapping[str, Any]:
        """As in transformers, the axes take the frequencies in turn whatever `mrope_interleaved` says."""
        own_keys = PARTIAL, SECTIONS, "mrope_interleaved"
        settings = rotary_settings(self.config, layer_type, self.config["rope_theta"], own_keys=own_keys)
        if settings["rope_type"] == "proportional":
            raise unimplemented("config.json has the rope_type 'proportional' for Qwen3.5")
        return {SECTIONS: [11, 11, 10]} | settings

    def rotary(self, layer_type: str, head_size: int) -> RotaryEmbedding:
        settings, max_positions = self.rotary_settings(layer_type), self.config["max_position_embeddings"]
        return RotaryEmbedding.of_leading_features(head_size, settings, max_positions)

    def settings(self) -> LlamaSettings:
        norm = partial(ZeroCenteredRMSNorm, eps=float(self.config["rms_norm_eps"]))
        return replace(super().settings(), norm=norm, qk_norm=True, mlp_bias=False)

    def delta_net_settings(self) -> DeltaNetSettings:
        config = self.config
        if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
            raise config.refusal("linear_num_key_heads")
        return DeltaNetSettings(
            key_heads=config["linear_num_key_heads"],
            value_heads=config["linear_num_value_heads"],
            key_size=config["linear_key_head_dim"],
            value_size=config["linear_value_head_dim"],
            kernel_size=config["linear_conv_kernel_dim"],
            norm_epsilon=float(config["rms_norm_eps"]),
        )

    def backbone(self) -> LlamaModel:
        return LlamaModel(self.settings(), partial(Qwen3_5Layer, sizes=self.delta_net_settings()))

    def gguf_settings(self) -> dict[str, Any]:
        settings, sizes = self.settings(), self.delta_net_settings()
        if sizes.value_size != sizes.key_size:
            raise unlike_llama_cpp("linear_value_head_dim", sizes.value_size)
        interval = [*settings.layer_types, FULL].index(FULL) + 1
        if settings.layer_types != periodic_layer_types(len(settings.layer_types), interval, LINEAR):
            raise unlike_llama_cpp("layer_types", settings.layer_types)
        rotary = self.rotary(FULL, settings.head_size)
        rotated, sections = settings.head_size - rotary.unrotated, list(rotary.settings[SECTIONS])
        if sum(sections) > settings.head_size or not in_gguf.rotates_all(sections, rotated // 2):
            raise unlike_llama_cpp(SECTIONS, sections)
        return super().gguf_settings() | {
            ROTATED_FEATURES: rotated,
            in_gguf.AXIS_SECTIONS: [*sections, 0],
            in_gguf.INTERVAL: interval,
            in_gguf.VALUE_WIDTH: sizes.value_heads * sizes.value_size,
        }

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        config = super().config_from_gguf(without(settings, ROTATED_FEATURES), tensor_names)
        layers = len(for_each_layer(settings, KEY_HEADS)) - settings.get(DRAFT_LAYERS, 0)
        layer_types = periodic_layer_types(layers, settings.get(in_gguf.INTERVAL, 4), LINEAR)
        if in_gguf.RECURRENT_LAYERS in settings:
            layer_types = [LINEAR if flag else FULL for flag in settings[in_gguf.RECURRENT_LAYERS][:layers]]
        share, sections = rotated_share(settings, config["head_dim"]), settings[in_gguf.AXIS_SECTIONS]
        if not in_gguf.rotates_all(sections, int(config["head_dim"] * share) // 2):
            raise unimplemented_in_file(in_gguf.AXIS_SECTIONS, sections)
        rotary = rope_parameters_in(config) | {PARTIAL: share, SECTIONS: sections[:3]}
        config = without(config, "rope_theta", "rope_scaling")
        return config | {"num_hidden_layers": layers, "layer_types": layer_types, "rope_parameters": rotary}
