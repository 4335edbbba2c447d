"""BERT: normalization after each residual sum, and learned positions."""

from typing import ClassVar

from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.sequences import CAUSAL


class Bert(Architecture):
    model_types: ClassVar = {"bert": "Bert"}
    other_classes: ClassVar = {"*ForMaskedLM": "masked", "*LMHeadModel": "next", "*ForPreTraining": "masked"}
    prefix = "bert"
    can_pack = True
    defaults: ClassVar = {
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "pad_token_id": 0,
        "is_decoder": False,
        "tie_word_embeddings": True,
    }
    #: The modules of a layer's attention.
    projections = ("self.query", "self.key", "self.value")
    mixer, mixed_norm = "output.dense", "output.LayerNorm"
    vocabulary_layer = "cls.predictions.decoder"

    @classmethod
    def check(cls, config: Config) -> None:
        config.require("position_embedding_type", "absolute")

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    def norm(self, name: str, x: Symbol) -> Symbol:
        return self.layer_norm(name, x, self.width, self.config["layer_norm_eps"])

    def thinned(self, x: Symbol) -> Symbol:
        return self.dropout(x, self.config["hidden_dropout_prob"])

    def words(self, fixed_row: int | None) -> Symbol:
        return self.embed("word_embeddings", self.width, fixed_row, (f"{self.vocabulary_layer}.weight",))

    def learned(self, name: str, rows: str) -> Symbol:
        return self.weight(f"{name}_embeddings.weight", self.config[rows], self.width)

    def embeddings(self) -> Symbol:
        x = self.words(self.config["pad_token_id"])
        x += self.lookup(self.learned("token_type", "type_vocab_size"), self.text_input("token_type_ids"))
        return x + self.lookup(self.learned("position", "max_position_embeddings"), self.tokens.positions)

    def position_bias(self) -> Symbol | None:
        return None

    def body(self) -> Symbol:
        c, width = self.config, self.width
        c.require("is_causal", c["is_decoder"])
        heads, size = c["num_attention_heads"], c.head_size("hidden_size", "num_attention_heads")
        with self.inside("embeddings"):
            x = self.thinned(self.norm("LayerNorm", self.embeddings()))
        biases = self.position_bias(), self.tokens.padding
        visible = self.tokens.visible(CAUSAL) if c["is_decoder"] else None
        for layer in range(c["num_hidden_layers"]):
            with self.inside(f"encoder.layer.{layer}.attention"):
                operands = [self.heads(self.linear(each, x, width, width), heads, size) for each in self.projections]
                mixed = self.attend(operands, size**-0.5, c["attention_probs_dropout_prob"], biases, visible)
                x = self.norm(self.mixed_norm, self.thinned(self.linear(self.mixer, mixed, width, width)) + x)
            with self.inside(f"encoder.layer.{layer}"):
                inner = self.linear("intermediate.dense", x, width, c["intermediate_size"])
                outer = self.linear(
                    "output.dense", self.activation(c["hidden_act"], inner), c["intermediate_size"], width
                )
                x = self.norm("output.LayerNorm", self.thinned(outer) + x)
        return x

    def pooled(self, x: Symbol) -> Symbol:
        return self.op.Tanh(self.linear("pooler.dense", self.first_token(x), self.width, self.width))

    def other_outputs(self, hidden: Symbol) -> dict[str, Symbol]:
        return {"pooler_output": self.pooled(hidden)} if self.has("pooler.dense.weight") else {}

    @property
    def head_dropout(self) -> float:
        return float(self.config.get("classifier_dropout", self.config["hidden_dropout_prob"]))

    def classify_text(self) -> Symbol:
        x = self.features()
        with self.inside(self.prefix):
            x = self.pooled(x)
        return self.label_scores("classifier", self.dropout(x, self.head_dropout), self.width)

    def classify_tokens(self) -> Symbol:
        return self.label_scores("classifier", self.dropout(self.features(), self.head_dropout), self.width)

    def transformed(self, x: Symbol) -> Symbol:
        """The features that the vocabulary is scored by."""
        with self.inside("cls.predictions.transform"):
            x = self.linear("dense", x, self.width, self.width)
            return self.norm("LayerNorm", self.activation(self.config["hidden_act"], x))

    def predict_masked(self) -> Symbol:
        layer = self.vocabulary_layer
        scores = self.vocabulary_scores(layer, self.transformed(self.features()))
        bias = self.weight(layer.replace("decoder", "bias"), self.config["vocab_size"], stored_as=[f"{layer}.bias"])
        return scores + self.tied(f"{layer}.bias", bias, is_always_tied=not self.has(f"{layer}.bias"))

    predict_next = predict_masked
