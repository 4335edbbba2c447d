"""ModernBERT: normalization first, rotary positions, a gated feed-forward layer, and windows in most layers."""

from typing import ClassVar

from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.rotary import FULL, SLIDING, Rotary, layer_type, rotary_settings


class ModernBert(Architecture):
    model_types: ClassVar = {"modernbert": "ModernBert"}
    can_pack = True
    defaults: ClassVar = {
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "pad_token_id": 50283,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls",
        **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
        **dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout"), 0.0),
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
        **dict.fromkeys(("decoder_bias", "tie_word_embeddings"), True),
    }

    def norm(self, name: str, x: Symbol) -> Symbol:
        return self.layer_norm(name, x, self.config["hidden_size"], self.config["norm_eps"], self.config["norm_bias"])

    def body(self) -> Symbol:
        c, tokens = self.config, self.tokens
        c.require("is_causal", False)
        width, heads, size = (
            c["hidden_size"],
            c["num_attention_heads"],
            c.head_size("hidden_size", "num_attention_heads"),
        )
        inner, reach = c["intermediate_size"], c["local_attention"] // 2
        thetas = {FULL: c["global_rope_theta"], SLIDING: c.get("local_rope_theta", c["global_rope_theta"])}
        turns = {
            kind: Rotary(tokens, size, rotary_settings(c, kind, theta), c["max_position_embeddings"])
            for kind, theta in thetas.items()
        }
        x = self.embed("embeddings.tok_embeddings", width, c["pad_token_id"], ("decoder.weight",))
        x = self.dropout(self.norm("embeddings.norm", x), c["embedding_dropout"])
        for layer in range(c["num_hidden_layers"]):
            kind = layer_type(c, layer, slides=layer % c["global_attn_every_n_layers"])
            with self.inside(f"layers.{layer}"):
                y = self.norm("attn_norm", x) if layer else x
                joined = self.linear("attn.Wqkv", y, width, 3 * width, c["attention_bias"])
                queries, keys, values = (self.heads(each, heads, size) for each in self.parts(joined, 3, width))
                operands = turns[kind](queries), turns[kind](keys), values
                visible = tokens.visible((-reach, reach)) if kind == SLIDING else None
                y = self.attend(operands, size**-0.5, c["attention_dropout"], [tokens.padding], visible)
                x += self.dropout(self.linear("attn.Wo", y, width, width, c["attention_bias"]), c["attention_dropout"])
                joined = self.linear("mlp.Wi", self.norm("mlp_norm", x), width, 2 * inner, c["mlp_bias"])
                y, gate = self.parts(joined, 2, inner)
                y = self.dropout(self.activation(c["hidden_activation"], y) * gate, c["mlp_dropout"])
                x += self.linear("mlp.Wo", y, inner, width, c["mlp_bias"])
        return self.norm("final_norm", x)

    def transformed(self, x: Symbol) -> Symbol:
        c = self.config
        x = self.linear("head.dense", x, c["hidden_size"], c["hidden_size"], c["classifier_bias"])
        return self.norm("head.norm", self.activation(c["classifier_activation"], x))

    def classified(self, x: Symbol) -> Symbol:
        x = self.dropout(self.transformed(x), self.config["classifier_dropout"])
        return self.label_scores("classifier", x, self.config["hidden_size"])

    def classify_text(self) -> Symbol:
        self.config.require("classifier_pooling", "cls", "mean")
        x = self.features()
        return self.classified(
            self.tokens.mean(x) if self.config["classifier_pooling"] == "mean" else self.first_token(x)
        )

    def classify_tokens(self) -> Symbol:
        return self.classified(self.features())

    def predict_masked(self) -> Symbol:
        scores = self.vocabulary_scores("decoder", self.transformed(self.features()))
        return (
            scores + self.weight("decoder.bias", self.config["vocab_size"]) if self.config["decoder_bias"] else scores
        )
