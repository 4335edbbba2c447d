"""DistilBERT."""

from typing import ClassVar

from benday import nn
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import MaskedLM, TokenClassifier, WithBackbone, span_scorer
from benday.models.pretrained.layers import (
    Backbone,
    LabelLayer,
    activation,
    dropout,
    dropout_probability,
    token_embedding,
)
from benday.nn import Tensor
from benday.nn.module import UNNAMED
from benday.nn.sequences.layout import SequenceLayout, split_heads

EPS = 1e-12


class DistilBertEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        self.word_embeddings = token_embedding(config["vocab_size"], config["dim"], config["pad_token_id"])
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], config["dim"])
        self.LayerNorm, self.dropout = nn.LayerNorm(config["dim"], EPS), dropout(config["dropout"])

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        return self.dropout(
            self.LayerNorm(self.word_embeddings(input_ids) + self.position_embeddings(layout.positions))
        )


class DistilBertAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["dim"]
        self.heads, self.dropout = (
            width // config.head_size("dim", "n_heads"),
            dropout_probability(config["attention_dropout"]),
        )
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.q_lin, self.k_lin, self.v_lin))
        return self.out_lin(layout.attend(queries, keys, values, dropout_p=self.dropout if self.training else 0))


class DistilBertFeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        self.lin1, self.lin2 = (
            nn.Linear(config["dim"], config["hidden_dim"]),
            nn.Linear(config["hidden_dim"], config["dim"]),
        )
        self.activation, self.dropout = activation(config["activation"]), dropout(config["dropout"])

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.lin2(self.activation(self.lin1(x))))


class DistilBertLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.attention, self.sa_layer_norm = DistilBertAttention(config), nn.LayerNorm(config["dim"], EPS)
        self.ffn, self.output_layer_norm = DistilBertFeedForward(config), nn.LayerNorm(config["dim"], EPS)

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        x = self.sa_layer_norm(self.attention(x, layout) + x)
        return self.output_layer_norm(self.ffn(x) + x)


class DistilBertTransformer(nn.Module):
    def __init__(self, config: Config) -> None:
        self.layer = nn.ModuleList(DistilBertLayer(config) for _ in config.layers(config["n_layers"]))

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        for layer in self.layer:
            x = layer(x, layout)
        return x


class DistilBertModel(Backbone):
    def __init__(self, config: Config) -> None:
        self.hidden_size = config["dim"]
        self.embeddings, self.transformer = DistilBertEmbeddings(config), DistilBertTransformer(config)

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        return self.transformer(self.embeddings(input_ids, layout), layout)


class DistilBertClassifier(WithBackbone):
    def __init__(self, prefix: str, backbone: Backbone, dropout: nn.Dropout, classifier: LabelLayer) -> None:
        super().__init__(prefix, backbone)
        self.pre_classifier = nn.Linear(backbone.hidden_size, backbone.hidden_size)
        self.dropout, self.classifier = dropout, classifier

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        first_token = layout.first_token(self.backbone(input_ids, layout))
        return self.classifier(self.dropout(self.pre_classifier(first_token).relu()))


class DistilBertLMHead(nn.Module):
    def __init__(self, config: Config) -> None:
        self.vocab_transform, self.activation = (
            nn.Linear(config["dim"], config["dim"]),
            activation(config["activation"]),
        )
        self.vocab_layer_norm = nn.LayerNorm(config["dim"], EPS)
        self.vocab_projector = nn.Linear(config["dim"], config["vocab_size"])

    def forward(self, x: Tensor) -> Tensor:
        return self.vocab_projector(self.vocab_layer_norm(self.activation(self.vocab_transform(x))))


class DistilBert(Architecture):
    """Builds DistilBERT from a config."""

    model_types: ClassVar = {"distilbert": "DistilBert"}
    prefix = "distilbert"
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
        "qa_dropout": 0.1,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
    }
    tied_weights: ClassVar = {"vocab_projector.weight": "embeddings.word_embeddings.weight"}

    def backbone(self) -> Backbone:
        self.config.require("is_causal", False)
        return DistilBertModel(self.config)

    def for_sequence_classification(self) -> nn.Module:
        head_dropout, classifier = dropout(self.config["seq_classif_dropout"]), self.label_layer(self.config["dim"])
        return DistilBertClassifier(self.prefix, self.backbone(), head_dropout, classifier)

    def for_token_classification(self) -> nn.Module:
        head_dropout, classifier = dropout(self.config["dropout"]), self.label_layer(self.config["dim"])
        return TokenClassifier(self.prefix, self.backbone(), head_dropout, classifier)

    def for_question_answering(self) -> nn.Module:
        return span_scorer(self.prefix, self.backbone(), dropout_probability(self.config["qa_dropout"]))

    def for_masked_lm(self) -> nn.Module:
        return MaskedLM(self.prefix, self.backbone(), UNNAMED, DistilBertLMHead(self.config))
