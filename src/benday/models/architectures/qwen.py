"""Qwen2 and Qwen3: Llama with a window in the later layers, and biases or norms on queries and keys."""

from dataclasses import replace
from typing import ClassVar

from benday.models.architectures.llama import LLAMA_GGUF, QK_NORMS_IN_GGUF, Llama, LlamaSettings
from benday.models.pretrained.rotary import layer_type


class Qwen2(Llama):
    """Builds Qwen2 from a config."""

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
    gguf: ClassVar = replace(LLAMA_GGUF, name="qwen2", interleaved=())
    gguf_lacks: ClassVar[tuple[str, ...]] = ("head_dim",)

    def settings(self) -> LlamaSettings:
        return replace(super().settings(), qkv_bias=True, output_bias=False, mlp_bias=False)

    def layer_type(self, layer: int) -> str:
        config = self.config
        has_window = config["use_sliding_window"] and config["sliding_window"]
        return layer_type(config, layer, is_other=has_window and layer >= config["max_window_layers"])


class Qwen3(Qwen2):
    """Builds Qwen3 from a config."""

    model_types: ClassVar = {"qwen3": "Qwen3"}
    defaults: ClassVar = {**Qwen2.defaults, "head_dim": 128}
    gguf: ClassVar = replace(Qwen2.gguf, name="qwen3", modules={**LLAMA_GGUF.modules, **QK_NORMS_IN_GGUF})
    gguf_lacks = ("attention_bias",)

    def settings(self) -> LlamaSettings:
        has_bias = bool(self.config["attention_bias"])
        return replace(super().settings(), qkv_bias=has_bias, output_bias=has_bias, qk_norm=True)
