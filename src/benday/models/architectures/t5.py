"""T5, and its gated form: RMS normalization, no biases, and a bias by relative position in each stack."""

from typing import Any, ClassVar

from benday.models.builder import Symbol
from benday.models.pretrained.decoder import EncoderDecoder
from benday.models.pretrained.sequences import CAUSAL, Tokens


class T5(EncoderDecoder):
    model_types: ClassVar = {"t5": "T5"}
    other_classes: ClassVar = {"*ForConditionalGeneration": "translation", "*WithLMHeadModel": "translation"}
    prefix = "transformer"
    defaults: ClassVar = {
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "pad_token_id": 0,
        "eos_token_id": 1,
        "classifier_dropout": 0.0,
        "tie_word_embeddings": True,
    }
    has_decoder = True

    def norm(self, name: str, x: Symbol) -> Symbol:
        return self.rms_norm(name, x, self.config["d_model"], self.config["layer_norm_epsilon"])

    def thinned(self, x: Symbol) -> Symbol:
        return self.dropout(x, self.config["dropout_rate"])

    def attention(
        self, module: str, x: Symbol, memory: Symbol | None, biases: list[Symbol | None], visible: Symbol | None = None
    ) -> Symbol:
        width, heads, size = (self.config[key] for key in ("d_model", "num_heads", "d_kv"))
        y = self.norm("layer_norm", x)
        operands = [
            self.heads(self.linear(f"{module}.{role}", source, width, heads * size, False), heads, size)
            for role, source in zip("qkv", (y, memory or y, memory or y), strict=True)
        ]
        mixed = self.attend(operands, 1, self.config["dropout_rate"], biases, visible)
        return x + self.thinned(self.linear(f"{module}.o", mixed, heads * size, width, False))

    def feed_forward(self, x: Symbol) -> Symbol:
        c, y = self.config, self.norm("layer_norm", x)
        form, width, inner = c["feed_forward_proj"], c["d_model"], c["d_ff"]
        function = c.get("dense_act_fn", "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-"))
        with self.inside("DenseReluDense"):
            if c.get("is_gated_act", form.startswith("gated-")):
                gate = self.activation(function, self.linear("wi_0", y, width, inner, False))
                y = gate * self.linear("wi_1", y, width, inner, False)
            else:
                y = self.activation(function, self.linear("wi", y, width, inner, False))
            return x + self.thinned(self.linear("wo", self.thinned(y), inner, width, False))

    def stack(self, tokens: Tokens, layers: int, memory: Symbol | None = None) -> Symbol:
        c = self.config
        words = self.tied("embed_tokens.weight", self.table, True) if self.has("embed_tokens.weight") else self.table
        x = self.thinned(self.lookup(words, tokens.ids))
        buckets, farthest = c["relative_attention_num_buckets"], c["relative_attention_max_distance"]
        table = self.weight("block.0.layer.0.SelfAttention.relative_attention_bias.weight", buckets, c["num_heads"])
        biases = [self.relative_bias(table, tokens.ahead, buckets, farthest, both_ways=not memory), tokens.padding]
        for layer in range(layers):
            with self.inside(f"block.{layer}.layer.0"):
                x = self.attention("SelfAttention", x, None, biases, memory and tokens.visible(CAUSAL))
            if memory:
                with self.inside(f"block.{layer}.layer.1"):
                    x = self.attention("EncDecAttention", x, memory, [self.tokens.padding])
            with self.inside(f"block.{layer}.layer.{2 if memory else 1}"):
                x = self.feed_forward(x)
        return self.thinned(self.norm("final_layer_norm", x))

    def body(self) -> Symbol:
        c, others = self.config, ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        c.require("is_decoder", False)
        self.table = self.weight("shared.weight", c["vocab_size"], c["d_model"], stored_as=others)
        with self.inside("encoder"):
            x = self.stack(self.tokens, c["num_layers"])
        with self.inside("decoder"):
            return (
                self.stack(self.targets(), c.get("num_decoder_layers", c["num_layers"]), x) if self.has_decoder else x
            )

    def bare_encoder(self) -> Symbol:
        self.has_decoder = False
        return self.bare()

    def classify_tokens(self) -> Symbol:
        c, self.has_decoder = self.config, False
        return self.label_scores("classifier", self.dropout(self.features(), c["classifier_dropout"]), c["d_model"])

    def spelled_out(self) -> dict[str, Any]:
        """Older configs say by not tying the head that its input is not scaled either."""
        return {"scale_decoder_outputs": self.config.get("scale_decoder_outputs", self.config["tie_word_embeddings"])}

    def translate(self) -> Symbol:
        x, is_scaled = self.features(prefix=""), self.spelled_out()["scale_decoder_outputs"]
        return self.vocabulary_scores("lm_head", x * self.config["d_model"] ** -0.5 if is_scaled else x)
