"""Mistral: Llama with a sliding window, and never a bias.

Ministral has that window in only some layers, and Ministral 3 makes its queries larger far into a text.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from benday.models.architectures.llama import LLAMA_GGUF, Llama, LlamaAttention, LlamaLayer, LlamaModel, LlamaSettings
from benday.models.gguf.layout import Settings, without
from benday.models.gguf.rotary import ORIGINAL_LENGTH, rope_parameters_in
from benday.models.pretrained.layers import Backbone
from benday.models.pretrained.rotary import FULL, ORIGINAL, SLIDING, RotaryEmbedding, layer_type, rotary_settings
from benday.nn import Tensor
from benday.nn.sequences.layout import SequenceLayout

QUERY_GROWTH = "llama_4_scaling_beta"
#: A GGUF file's keys for that, and for the `mscale_all_dim` by which YaRN's amplitude is lowered.
GROWTH_IN_GGUF, DAMPING_IN_GGUF = "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"


class Mistral(Llama):
    """Builds Mistral or Ministral from a config."""

    model_types: ClassVar = {"mistral": "Mistral", "ministral": "Ministral"}
    multimodal_types: ClassVar = {"mistral3": "mistral"}
    other_classes: ClassVar = {}
    defaults: ClassVar = {
        **Llama.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }
    gguf: ClassVar = LLAMA_GGUF

    def settings(self) -> LlamaSettings:
        return replace(super().settings(), qkv_bias=False, output_bias=False, mlp_bias=False)

    def layer_type(self, layer: int) -> str:
        return layer_type(self.config, layer, is_other=self.config["sliding_window"])


class Ministral3Attention(LlamaAttention):
    """Its queries grow with the logarithm of how many times the text has passed the length that it was trained on."""

    def __init__(self, settings: LlamaSettings, layer_type: str, growth: float, trained_length: int) -> None:
        super().__init__(settings, layer_type)
        self.growth, self.trained_length = growth, trained_length

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layout: SequenceLayout) -> Tensor:
        factors = 1 + self.growth * (layout.positions // self.trained_length).float().log1p()
        return super().attend(queries * factors[:, None, :, None], keys, values, layout)


class Ministral3Layer(LlamaLayer):
    def __init__(self, settings: LlamaSettings, layer_type: str, growth: float, trained_length: int) -> None:
        super().__init__(settings, layer_type)
        self.self_attn = Ministral3Attention(settings, layer_type, growth, trained_length)


class Ministral3(Mistral):
    """Builds Ministral 3 from a config."""

    model_types: ClassVar = {"ministral3": "Ministral3"}
    defaults: ClassVar = {
        **Mistral.defaults,
        "vocab_size": 131_072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 11,
        "sliding_window": None,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, QUERY_GROWTH: 0.1},
    }
    gguf: ClassVar = replace(LLAMA_GGUF, name="mistral3", other_settings=(GROWTH_IN_GGUF, DAMPING_IN_GGUF))

    def layer_type(self, layer: int) -> str:
        return SLIDING if self.config["sliding_window"] else FULL

    def rotary_settings(self, layer_type: str) -> Mapping[str, Any]:
        own_keys = QUERY_GROWTH, "max_position_embeddings"
        return rotary_settings(self.config, layer_type, self.config["rope_theta"], own_keys=own_keys)

    def backbone(self) -> Backbone:
        rotary = self.rotary_settings(FULL)
        layer = partial(Ministral3Layer, growth=float(rotary[QUERY_GROWTH]), trained_length=int(rotary[ORIGINAL]))
        return LlamaModel(self.settings(), layer)

    def gguf_rotary(self, rotary: RotaryEmbedding) -> dict[str, Any]:
        given = dict(rotary.settings)
        written = {GROWTH_IN_GGUF: float(given[QUERY_GROWTH]), ORIGINAL_LENGTH: int(given[ORIGINAL])}
        if given.get("mscale") == 1 and "attention_factor" not in given:
            written[DAMPING_IN_GGUF] = float(given.pop("mscale_all_dim", 0))
        undamped = RotaryEmbedding(self.settings().head_size, given, self.config["max_position_embeddings"])
        return super().gguf_rotary(undamped) | written

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        config = super().config_from_gguf(settings, tensor_names)
        rotary = rope_parameters_in(config)
        rotary[ORIGINAL] = settings.get(ORIGINAL_LENGTH, settings["context_length"])
        rotary[QUERY_GROWTH] = settings.get(GROWTH_IN_GGUF, 0.0)
        if rotary["rope_type"] == "yarn" and settings.get(DAMPING_IN_GGUF):
            rotary |= {"mscale": 1.0, "mscale_all_dim": settings[DAMPING_IN_GGUF]}
        return without(config, "rope_theta", "rope_scaling") | {"rope_parameters": rotary}
