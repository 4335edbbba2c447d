"""Mistral: Llama with a sliding window, and never a bias. Ministral has that window in only some layers."""

from dataclasses import replace
from typing import ClassVar

from benday.models.architectures.llama import LLAMA_GGUF, Llama, LlamaSettings
from benday.models.pretrained.rotary import layer_type


class Mistral(Llama):
    """Builds Mistral or Ministral from a config."""

    model_types: ClassVar = {"mistral": "Mistral", "ministral": "Ministral"}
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
        return layer_type(self.config, layer, slides=self.config["sliding_window"])
