"""RoBERTa and XLM-RoBERTa: BERT with positions that skip padding, one token type, and other heads."""

from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.models.architectures.bert import Bert
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import ClassificationHead, FirstTokenClassifier, MaskedLM
from benday.models.pretrained.layers import dropout, token_embedding
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout


class RobertaEmbeddings(nn.Module):
    """Padding has the position of its own id, and the tokens count on from there."""

    def __init__(self, config: Config, padding_id: int, token_types: int) -> None:
        width, self.padding_id = config["hidden_size"], padding_id
        self.word_embeddings = token_embedding(config["vocab_size"], width, padding_id)
        self.position_embeddings = token_embedding(config["max_position_embeddings"], width, padding_id)
        self.token_type_embeddings = nn.Embedding(token_types, width) if token_types else None
        self.LayerNorm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.dropout = dropout(config["hidden_dropout_prob"])

    def forward(self, input_ids: Tensor, layout: SequenceLayout, token_type_ids: Tensor | None = None) -> Tensor:
        is_counted = layout.unpack(input_ids) != self.padding_id
        positions = layout.pack(is_counted.cumsum(1) * is_counted + self.padding_id)
        x = self.word_embeddings(input_ids) + self.position_embeddings(positions)
        if self.token_type_embeddings and token_type_ids is not None:
            x = x + self.token_type_embeddings(token_type_ids)
        elif self.token_type_embeddings:
            x = x + self.token_type_embeddings.weight[0]
        return self.dropout(self.LayerNorm(x))


class RobertaLMHead(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        self.bias = nn.Parameter.empty(config["vocab_size"])  # the decoder's is tied to it
        self.dense, self.layer_norm = nn.Linear(width, width), nn.LayerNorm(width, config["layer_norm_eps"])
        self.decoder = nn.Linear(width, config["vocab_size"])

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.layer_norm(F.gelu(self.dense(x))))


class Roberta(Bert):
    """Builds RoBERTa and XLM-RoBERTa from a config."""

    model_types: ClassVar = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
    other_classes: ClassVar = {}
    prefix = "roberta"
    defaults: ClassVar = {**Bert.defaults, "vocab_size": 50265, "pad_token_id": 1}
    tied_weights: ClassVar = {
        "lm_head.decoder.weight": "embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }
    tied_if_missing = ("lm_head.decoder.bias",)

    def max_positions(self) -> int:
        return int(self.config["max_position_embeddings"] - self.config["pad_token_id"] - 1)

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        return super().inputs(kind) if self.config["type_vocab_size"] > 1 else Architecture.inputs(self, kind)

    def embeddings(self) -> nn.Module:
        return RobertaEmbeddings(self.config, self.config["pad_token_id"], self.config["type_vocab_size"])

    def for_sequence_classification(self) -> nn.Module:
        head = ClassificationHead(self.head_dropout(), self.label_layer(self.config["hidden_size"]))
        return FirstTokenClassifier(self.prefix, self.backbone(), head)

    def for_masked_lm(self) -> nn.Module:
        return MaskedLM(self.prefix, self.backbone(), "lm_head", RobertaLMHead(self.config))
