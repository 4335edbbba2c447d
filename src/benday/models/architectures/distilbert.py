"""DistilBERT."""

from typing import ClassVar

from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture


class DistilBert(Architecture):
    model_types: ClassVar = {"distilbert": "DistilBert"}
    prefix = "distilbert"
    can_pack = True
    defaults: ClassVar = {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "n_layers": 6,
        "n_heads": 12,
        "dim": 768,
        "hidden_dim": 3072,
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "activation": "gelu",
        "seq_classif_dropout": 0.2,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
    }

    def norm(self, name: str, x: Symbol) -> Symbol:
        return self.layer_norm(name, x, self.config["dim"], 1e-12)

    def body(self) -> Symbol:
        c = self.config
        c.require("is_causal", False)
        width, heads, size = c["dim"], c["n_heads"], c.head_size("dim", "n_heads")
        with self.inside("embeddings"):
            x = self.embed("word_embeddings", width, c["pad_token_id"], ("vocab_projector.weight",))
            places = self.weight("position_embeddings.weight", c["max_position_embeddings"], width)
            x = self.dropout(self.norm("LayerNorm", x + self.lookup(places, self.tokens.positions)), c["dropout"])
        for layer in range(c["n_layers"]):
            with self.inside(f"transformer.layer.{layer}"):
                operands = [self.heads(self.linear(f"attention.{n}_lin", x, width, width), heads, size) for n in "qkv"]
                mixed = self.attend(operands, size**-0.5, c["attention_dropout"], [self.tokens.padding])
                x = self.norm("sa_layer_norm", self.linear("attention.out_lin", mixed, width, width) + x)
                inner = self.activation(c["activation"], self.linear("ffn.lin1", x, width, c["hidden_dim"]))
                outer = self.dropout(self.linear("ffn.lin2", inner, c["hidden_dim"], width), c["dropout"])
                x = self.norm("output_layer_norm", outer + x)
        return x

    def classify_text(self) -> Symbol:
        width = self.config["dim"]
        x = self.op.Relu(self.linear("pre_classifier", self.first_token(self.features()), width, width))
        return self.label_scores("classifier", self.dropout(x, self.config["seq_classif_dropout"]), width)

    def classify_tokens(self) -> Symbol:
        c = self.config
        return self.label_scores("classifier", self.dropout(self.features(), c["dropout"]), c["dim"])

    def predict_masked(self) -> Symbol:
        c = self.config
        x = self.activation(c["activation"], self.linear("vocab_transform", self.features(), c["dim"], c["dim"]))
        scores = self.vocabulary_scores("vocab_projector", self.norm("vocab_layer_norm", x))
        return scores + self.weight("vocab_projector.bias", c["vocab_size"])
