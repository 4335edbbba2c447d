"""Gemma 2: the layers of Gemma 3 with a soft cap inside attention, and no norms on queries and keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from benday.models.architectures.gemma3 import Gemma3
from benday.models.architectures.llama import LlamaSettings
from benday.models.pretrained.rotary import rotary_settings


class Gemma2(Gemma3):
    """Builds Gemma 2 from a config."""

    model_types: ClassVar = {"gemma2": "Gemma2"}
    other_classes: ClassVar = {}
    missing_heads = ()
    defaults: ClassVar = {
        **Gemma3.defaults,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "rope_theta": 10_000.0,
        "sliding_window_pattern": 2,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }

    def rotary_settings(self, layer_type: str) -> Mapping[str, object]:
        return rotary_settings(self.config, layer_type, self.config["rope_theta"])

    def settings(self) -> LlamaSettings:
        self.config.require("use_bidirectional_attention", False)
        self.config.require("sliding_window_pattern", 2)
        return replace(
            super().settings(), qk_norm=False, attention_softcap=self.config.get("attn_logit_softcapping", 0)
        )
