"""BART: two stacks like BERT's, the second of which also attends to the first."""

from typing import ClassVar

import numpy as np

from benday.models.builder import Symbol
from benday.models.pretrained.decoder import EncoderDecoder
from benday.models.pretrained.sequences import CAUSAL, Tokens

SPARE_POSITIONS = 2


class Bart(EncoderDecoder):
    model_types: ClassVar = {"bart": "Bart"}
    defaults: ClassVar = {
        "vocab_size": 50265,
        "max_position_embeddings": 1024,
        "activation_function": "gelu",
        "d_model": 1024,
        "dropout": 0.1,
        "scale_embedding": False,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
        "num_labels": 3,
        "tie_word_embeddings": True,
        **dict.fromkeys(("attention_dropout", "activation_dropout", "classifier_dropout"), 0.0),
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in {"layers": 12, "ffn_dim": 4096, "attention_heads": 16, "layerdrop": 0.0}.items()
        },
    }

    def joined(self, norm: str, x: Symbol, change: Symbol) -> Symbol:
        return self.layer_norm(norm, x + self.dropout(change, self.config["dropout"]), self.config["d_model"], 1e-5)

    def attention(self, module: str, side: str, x: Symbol, source: Symbol, tokens: Tokens) -> Symbol:
        """To `source`, which has the features of `tokens`."""
        c, key = self.config, f"{side}_attention_heads"
        width, size = c["d_model"], c.head_size("d_model", key)
        operands = [
            self.heads(self.linear(f"{module}.{role}_proj", each, width, width), c[key], size)
            for role, each in zip("qkv", (x, source, source), strict=True)
        ]
        visible = tokens.visible(CAUSAL) if side == "decoder" and source is x else None
        mixed = self.attend(operands, size**-0.5, c["attention_dropout"], [tokens.padding], visible)
        return self.joined(f"{module}_layer_norm", x, self.linear(f"{module}.out_proj", mixed, width, width))

    def stack(self, side: str, tokens: Tokens, memory: Symbol | None = None) -> Symbol:
        c = self.config
        width, inner, skipped = c["d_model"], c[f"{side}_ffn_dim"], c[f"{side}_layerdrop"]
        table = self.tied("embed_tokens.weight", self.table, is_always_tied=not self.has("embed_tokens.weight"))
        x = self.lookup(table, tokens.ids, c["pad_token_id"]) * (width**0.5 if c["scale_embedding"] else 1)
        places = self.weight("embed_positions.weight", c["max_position_embeddings"] + SPARE_POSITIONS, width)
        x += self.lookup(places, tokens.positions + SPARE_POSITIONS)
        x = self.dropout(self.layer_norm("layernorm_embedding", x, width, 1e-5), c["dropout"])
        for layer in range(c[f"{side}_layers"]):
            with self.inside(f"layers.{layer}"):
                y = self.attention("self_attn", side, x, x, tokens)
                y = self.attention("encoder_attn", side, y, memory, self.tokens) if memory else y
                wide = self.activation(c["activation_function"], self.linear("fc1", y, width, inner))
                wide = self.dropout(wide, c["activation_dropout"])
                y = self.joined("final_layer_norm", y, self.linear("fc2", wide, inner, width))
            if skipped:
                y = self.op.Where(self.dropout(self.op.Constant(value=np.float32(1)), skipped) > 0, y, x)
            x = y
        return x

    def body(self) -> Symbol:
        c, others = self.config, ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
        for key in ("normalize_before", "add_final_layer_norm", "static_position_embeddings", "is_decoder"):
            c.require(key, False)
        c.require("normalize_embedding", True)
        self.table = self.weight("shared.weight", c["vocab_size"], c["d_model"], stored_as=others)
        with self.inside("encoder"):
            x = self.stack("encoder", self.tokens)
        with self.inside("decoder"):
            return self.stack("decoder", self.targets(), x)

    def translate(self) -> Symbol:
        scores, shape = self.vocabulary_scores("lm_head", self.features()), (1, self.config["vocab_size"])
        if self.has("final_logits_bias"):
            return scores + self.buffer("final_logits_bias", *shape)
        self.keep("final_logits_bias", np.zeros(shape, np.float32))
        return scores
