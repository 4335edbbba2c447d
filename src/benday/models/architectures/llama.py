"""Llama: RMS normalization, rotary positions, grouped heads and a gated feed-forward layer."""

from typing import Any, ClassVar

from benday.models.builder import Symbol
from benday.models.pretrained.decoder import Decoder
from benday.models.pretrained.rotary import FULL, SLIDING, Rotary, rotary_settings
from benday.models.pretrained.sequences import CAUSAL, Band


class Llama(Decoder):
    model_types: ClassVar = {"llama": "Llama"}
    other_classes: ClassVar = {"*ForCausalLM": "next", "LLaMAForCausalLM": "next"}
    defaults: ClassVar = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "attention_dropout": 0.0,
        **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias"), False),
    }
    activation_key = "hidden_act"
    normalizes_heads = False
    can_pack = True

    # What its relatives change

    def norm(self, name: str, x: Symbol, width: int | None = None) -> Symbol:
        return self.rms_norm(name, x, width or self.config["hidden_size"], self.config["rms_norm_eps"])

    def has_bias(self, module: str) -> bool:
        return bool(self.config["mlp_bias" if module.startswith("mlp") else "attention_bias"])

    def type_of(self, layer: int) -> str:
        return FULL

    def band(self, kind: str) -> Band | None:
        self.config.require("is_causal", True)
        return (1 - self.config["sliding_window"], 0) if kind == SLIDING else CAUSAL

    def rotary(self, kind: str) -> dict[str, Any]:
        return rotary_settings(self.config, kind, self.config["rope_theta"])

    def scale(self) -> float:
        return float(self.head_size**-0.5)

    def embeddings(self) -> Symbol:
        c = self.config
        return self.embed("embed_tokens", c["hidden_size"], c.get("pad_token_id"), ("lm_head.weight",))

    def layer(self, x: Symbol, kind: str, turn: Rotary) -> Symbol:
        x += self.attention(self.norm("input_layernorm", x), kind, turn)
        return x + self.feed_forward(self.norm("post_attention_layernorm", x))

    # What they share

    def longest_text(self) -> int | None:
        """Rotary positions have no end."""
        return None

    @property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.config.head_size("hidden_size", "num_attention_heads"))

    def project(self, module: str, x: Symbol, inputs: int, outputs: int) -> Symbol:
        return self.linear(module, x, inputs, outputs, self.has_bias(module))

    def attention(self, x: Symbol, kind: str, turn: Rotary) -> Symbol:
        c, size, band = self.config, self.head_size, self.band(kind)
        heads, groups = c["num_attention_heads"], c.get("num_key_value_heads", c["num_attention_heads"])
        if heads % groups:
            raise c.refusal("num_key_value_heads")
        operands = []
        for role, count in (("q", heads), ("k", groups), ("v", groups)):
            y = self.heads(self.project(f"self_attn.{role}_proj", x, c["hidden_size"], count * size), count, size)
            if role != "v":
                y = turn(self.norm(f"self_attn.{role}_norm", y, size) if self.normalizes_heads else y)
            operands.append(self.repeated(y, count, heads // count, size))
        visible = self.tokens.visible(band) if band else None
        mixed = self.attend(operands, self.scale(), c["attention_dropout"], [self.tokens.padding], visible)
        return self.project("self_attn.o_proj", mixed, heads * size, c["hidden_size"])

    def feed_forward(self, x: Symbol) -> Symbol:
        width, inner = self.config["hidden_size"], self.config["intermediate_size"]
        gate = self.activation(self.config[self.activation_key], self.project("mlp.gate_proj", x, width, inner))
        return self.project("mlp.down_proj", gate * self.project("mlp.up_proj", x, width, inner), inner, width)

    def body(self) -> Symbol:
        x, turns = self.embeddings(), {}
        for layer in range(self.config["num_hidden_layers"]):
            if (kind := self.type_of(layer)) not in turns:
                longest = self.config["max_position_embeddings"]
                turns[kind] = Rotary(self.tokens, self.head_size, self.rotary(kind), longest)
            with self.inside(f"layers.{layer}"):
                x = self.layer(x, kind, turns[kind])
        return self.norm("norm", x)
