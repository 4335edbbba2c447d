"""Gemma 3's text model: Llama with norms around each block, and windows that have their own rotary positions."""

import math
from typing import Any, ClassVar

from benday.models.architectures.llama import Llama
from benday.models.builder import Symbol
from benday.models.pretrained.rotary import FULL, SLIDING, Rotary, layer_type, rotary_settings
from benday.models.pretrained.sequences import Band


class Gemma3(Llama):
    model_types: ClassVar = {"gemma3_text": "Gemma3Text"}
    other_classes: ClassVar = {"Gemma3ForCausalLM": "next"}
    defaults: ClassVar = {
        **Llama.defaults,
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256.0,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "use_bidirectional_attention": False,
    }
    activation_key = "hidden_activation"
    normalizes_heads = True

    @classmethod
    def classes(cls, model_type: str) -> dict[str, str]:
        return {name: kind for name, kind in super().classes(model_type).items() if kind != "tokens"}

    def norm(self, name: str, x: Symbol, width: int | None = None) -> Symbol:
        return self.rms_norm(name, x, width or self.config["hidden_size"], self.config["rms_norm_eps"], offset=1)

    def has_bias(self, module: str) -> bool:
        return module.startswith("self_attn") and bool(self.config["attention_bias"])

    def type_of(self, layer: int) -> str:
        return layer_type(self.config, layer, slides=(layer + 1) % self.config["sliding_window_pattern"])

    def band(self, kind: str) -> Band | None:
        if not self.config["use_bidirectional_attention"]:
            return super().band(kind)
        reach = self.config["sliding_window"] // 2
        return (-reach, reach) if kind == SLIDING else None

    def rotary(self, kind: str) -> dict[str, Any]:
        theta = self.config["rope_theta" if kind == FULL else "rope_local_base_freq"]
        return rotary_settings(self.config, kind, theta, is_scaled=kind == FULL)

    def scale(self) -> float:
        """As in transformers, `attn_logit_softcapping` has no say in this architecture."""
        return float(self.config["query_pre_attn_scalar"] ** -0.5)

    def embeddings(self) -> Symbol:
        return super().embeddings() * math.sqrt(self.config["hidden_size"])

    def layer(self, x: Symbol, kind: str, turn: Rotary) -> Symbol:
        x += self.norm("post_attention_layernorm", self.attention(self.norm("input_layernorm", x), kind, turn))
        return x + self.norm("post_feedforward_layernorm", self.feed_forward(self.norm("pre_feedforward_layernorm", x)))

    def predict_next(self) -> Symbol:
        scores, cap = super().predict_next(), self.config.get("final_logit_softcapping")
        return self.op.Tanh(scores / cap) * cap if cap else scores
