"""RoBERTa and XLM-RoBERTa: BERT with positions that skip padding, one token type, and other heads."""

from typing import ClassVar

import numpy as np

from benday.models.architectures.bert import Bert
from benday.models.builder import Symbol


class Roberta(Bert):
    model_types: ClassVar = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
    other_classes: ClassVar = {}
    prefix = "roberta"
    defaults: ClassVar = {**Bert.defaults, "vocab_size": 50265, "pad_token_id": 1}
    vocabulary_layer = "lm_head.decoder"

    def longest_text(self) -> int:
        return int(self.config["max_position_embeddings"] - self.config["pad_token_id"] - 1)

    def words_in_place(self, padding: int) -> Symbol:
        """Padding has the position of its own id, and the tokens count on from there."""
        x, counts = self.words(padding), self.op.Cast(self.tokens.other_than(padding), to=np.int64)
        positions = self.tokens.running_total(counts) * counts + padding
        return x + self.lookup(self.learned("position", "max_position_embeddings"), positions, padding)

    def embeddings(self) -> Symbol:
        x, types = self.words_in_place(self.config["pad_token_id"]), self.learned("token_type", "type_vocab_size")
        has_types = self.config["type_vocab_size"] > 1
        return x + self.op.Gather(types, self.text_input("token_type_ids") if has_types else 0)

    def classify_text(self) -> Symbol:
        return self.dense_head("classifier", self.first_token(self.features()), self.width, self.head_dropout)

    def transformed(self, x: Symbol) -> Symbol:
        return self.norm("lm_head.layer_norm", self.op.Gelu(self.linear("lm_head.dense", x, self.width, self.width)))
