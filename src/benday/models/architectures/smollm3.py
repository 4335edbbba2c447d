"""SmolLM3: Llama with no rotary positions (NoPE) in every fourth layer."""

from dataclasses import replace
from typing import Any, ClassVar

from benday.models.architectures.llama import LLAMA_GGUF, Llama, LlamaSettings
from benday.models.gguf.layout import unlike_llama_cpp
from benday.models.pretrained.rotary import layer_type

#: llama.cpp has this interval, whatever a file says.
USUAL_INTERVAL = 4


class SmolLM3(Llama):
    """Builds SmolLM3 from a config."""

    model_types: ClassVar = {"smollm3": "SmolLM3"}
    other_classes: ClassVar = {}
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000.0,
        "pad_token_id": 128_004,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": USUAL_INTERVAL,
        "use_sliding_window": False,
        "sliding_window": None,
    }
    gguf: ClassVar = replace(LLAMA_GGUF, name="smollm3")
    gguf_lacks = ("attention_bias", "mlp_bias", "head_dim")

    def has_rotary(self, layer: int) -> bool:
        """Despite its name, `no_rope_layers` has a 1 for each layer that has rotary positions."""
        if (listed := self.config.get("no_rope_layers")) is not None:
            return bool(listed[layer])
        return bool((layer + 1) % self.config["no_rope_layer_interval"])

    def layer_type(self, layer: int) -> str:
        config = self.config
        has_window = config["use_sliding_window"] and config["sliding_window"]
        return layer_type(config, layer, is_other=has_window and not self.has_rotary(layer))

    def settings(self) -> LlamaSettings:
        settings = super().settings()
        layers = range(len(settings.layer_types))
        return replace(settings, unrotated_layers=frozenset(layer for layer in layers if not self.has_rotary(layer)))

    def gguf_settings(self) -> dict[str, Any]:
        settings = self.settings()
        layers = range(len(settings.layer_types))
        if settings.unrotated_layers != set(layers[USUAL_INTERVAL - 1 :: USUAL_INTERVAL]):
            raise unlike_llama_cpp("no_rope_layers", [int(self.has_rotary(layer)) for layer in layers])
        return super().gguf_settings()
