"""IBM's Granite: Llama with constant factors on the embedding, the attention, each block's result and the logits."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from benday import nn
from benday.models.architectures.llama import LLAMA_GGUF, Llama, LlamaLayer, LlamaModel, LlamaSettings
from benday.models.gguf.layout import Settings, unimplemented_in_file, unlike_llama_cpp
from benday.models.pretrained.heads import CausalLM
from benday.models.pretrained.layers import Backbone
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout
from benday.nn.sequences.rope import Rotation

#: Each factor's key in config.json, and in a GGUF file. llama.cpp takes a zero there to mean its own default.
FACTORS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


class GraniteLayer(LlamaLayer):
    def __init__(self, settings: LlamaSettings, layer_type: str, residual_scale: float) -> None:
        super().__init__(settings, layer_type)
        self.residual_scale = residual_scale

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rope, layout, cache) * self.residual_scale
        return x + self.mlp(self.post_attention_layernorm(x)) * self.residual_scale


class GraniteForCausalLM(CausalLM):
    def __init__(self, prefix: str, backbone: Backbone, vocab_size: int, logits_scaling: float) -> None:
        super().__init__(prefix, backbone, vocab_size)
        self.logits_scaling = logits_scaling

    def logits(self, hidden: Tensor) -> Tensor:
        """Divide before the head and not after it, so that the loss can still take the logits in chunks."""
        return self.lm_head(hidden / self.logits_scaling)


class Granite(Llama):
    """Builds Granite from a config."""

    model_types: ClassVar = {"granite": "Granite"}
    other_classes: ClassVar = {}
    missing_heads = ("sequence-classification", "token-classification")
    defaults: ClassVar = {**Llama.defaults, **dict.fromkeys(FACTORS, 1.0)}
    gguf: ClassVar = replace(LLAMA_GGUF, name="granite", settings={**LLAMA_GGUF.settings, **FACTORS})

    def settings(self) -> LlamaSettings:
        config = self.config
        return replace(
            super().settings(),
            embedding_scale=float(config["embedding_multiplier"]),
            attention_scale=float(config["attention_multiplier"]),
        )

    def backbone(self) -> Backbone:
        layer = partial(GraniteLayer, residual_scale=float(self.config["residual_multiplier"]))
        return LlamaModel(self.settings(), layer)

    def for_causal_lm(self) -> nn.Module:
        if not (scaling := float(self.config["logits_scaling"])):
            raise self.config.refusal("logits_scaling")
        return GraniteForCausalLM(self.prefix, self.backbone(), self.config["vocab_size"], scaling)

    def gguf_settings(self) -> dict[str, Any]:
        for key in FACTORS:
            if not self.config[key]:
                raise unlike_llama_cpp(key, self.config[key])
        return super().gguf_settings()

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        # For this architecture, the last of these switches rotary positions off.
        for key in (*FACTORS.values(), "rope.scaling.finetuned"):
            if not settings.get(key, True):
                raise unimplemented_in_file(key, settings[key])
        return super().config_from_gguf(settings, tensor_names)
