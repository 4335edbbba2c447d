"""Gemma 2: the layers of Gemma 3 with a soft cap inside attention, and no norms on queries and keys."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from benday.models.architectures.gemma3 import GEMMA3_GGUF, Gemma3
from benday.models.architectures.llama import LlamaSettings
from benday.models.gguf.layout import Settings, unimplemented_in_file, unlike_llama_cpp
from benday.models.pretrained.rotary import SLIDING, rotary_settings

SOFT_CAPS = "attn_logit_softcapping", "final_logit_softcapping"  # a config and a GGUF file call them the same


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
    gguf: ClassVar = replace(GEMMA3_GGUF, name="gemma2", other_settings=SOFT_CAPS)
    gguf_interval, gguf_layers_of_27b = 2, 46

    def rotary_settings(self, layer_type: str) -> Mapping[str, object]:
        return rotary_settings(self.config, layer_type, self.config["rope_theta"])

    def settings(self) -> LlamaSettings:
        self.config.require("use_bidirectional_attention", False)
        self.config.require("sliding_window_pattern", 2)
        return replace(
            super().settings(), qk_norm=False, attention_softcap=self.config.get("attn_logit_softcapping", 0)
        )

    def gguf_settings(self) -> dict[str, Any]:
        for key in (*SOFT_CAPS, "tie_word_embeddings"):
            if not self.config[key]:
                raise unlike_llama_cpp(key, self.config[key])
        if SLIDING not in (layer_types := self.settings().layer_types):
            raise unlike_llama_cpp("layer_types", layer_types)
        return super().gguf_settings() | {key: float(self.config[key]) for key in SOFT_CAPS}

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        usual = {key: cls.defaults[key] for key in SOFT_CAPS} | {"attention.sliding_window": 4096}
        config = super().config_from_gguf(settings := usual | dict(settings), tensor_names)
        if settings.get("rope.freq_base_swa", config["rope_theta"]) != config["rope_theta"]:
            raise unimplemented_in_file("rope.freq_base_swa", settings["rope.freq_base_swa"])
        del config["rope_local_base_freq"]
        return config | {key: settings[key] for key in SOFT_CAPS}
