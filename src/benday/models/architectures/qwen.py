"""Qwen2 and Qwen3: Llama with a window in the later layers, and biases or norms on queries and keys."""

from typing import ClassVar

from benday.models.architectures.llama import Llama
from benday.models.pretrained.rotary import layer_type


class Qwen2(Llama):
    model_types: ClassVar = {"qwen2": "Qwen2"}
    other_classes: ClassVar = {}
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 151_936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def has_bias(self, module: str) -> bool:
        return module.endswith(("q_proj", "k_proj", "v_proj"))

    def type_of(self, layer: int) -> str:
        c = self.config
        has_window = c["use_sliding_window"] and c["sliding_window"]
        return layer_type(c, layer, slides=has_window and layer >= c["max_window_layers"])


class Qwen3(Qwen2):
    model_types: ClassVar = {"qwen3": "Qwen3"}
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}
    normalizes_heads = True

    def has_bias(self, module: str) -> bool:
        return module.startswith("self_attn") and bool(self.config["attention_bias"])
