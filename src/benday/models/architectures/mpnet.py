"""MPNet: RoBERTa with no token types, and a bias by relative position that all layers share."""

from typing import ClassVar

from benday.models.architectures.roberta import Roberta
from benday.models.builder import Symbol

#: transformers takes these as they are, whatever the config says.
PADDING, BUCKETS, FARTHEST = 1, 32, 128


class MPNet(Roberta):
    model_types: ClassVar = {"mpnet": "MPNet"}
    prefix = "mpnet"
    can_pack = False
    defaults: ClassVar = {**Roberta.defaults, "vocab_size": 30527, "relative_attention_num_buckets": BUCKETS}
    projections = ("attn.q", "attn.k", "attn.v")
    mixer, mixed_norm = "attn.o", "LayerNorm"

    @classmethod
    def classes(cls, model_type: str) -> dict[str, str]:
        return {name: kind for name, kind in super().classes(model_type).items() if kind != "next"}

    def embeddings(self) -> Symbol:
        self.config.require("is_decoder", False)
        return self.words_in_place(PADDING)

    def position_bias(self) -> Symbol:
        shape = self.config["relative_attention_num_buckets"], self.config["num_attention_heads"]
        table = self.weight("encoder.relative_attention_bias.weight", *shape)
        return self.relative_bias(table, self.tokens.ahead, BUCKETS, FARTHEST, both_ways=True)

    @property
    def head_dropout(self) -> float:
        return float(self.config["hidden_dropout_prob"])
