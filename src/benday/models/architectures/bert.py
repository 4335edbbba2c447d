"""BERT: normalization after each residual sum, and learned positions."""

from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.models.pretrained.architecture import TOKENS, Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import BaseModel, MaskedLM, TokenClassifier, WithBackbone, span_scorer
from benday.models.pretrained.layers import (
    Backbone,
    LabelLayer,
    Pooler,
    activation,
    dropout,
    dropout_probability,
    token_embedding,
)
from benday.nn import Tensor
from benday.nn.sequences.layout import SequenceLayout, split_heads


class BertEmbeddings(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        self.word_embeddings = token_embedding(config["vocab_size"], width, config["pad_token_id"])
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], width)
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width)
        self.LayerNorm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.dropout = dropout(config["hidden_dropout_prob"])

    def forward(self, input_ids: Tensor, layout: SequenceLayout, token_type_ids: Tensor) -> Tensor:
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
        return self.dropout(self.LayerNorm(x + self.position_embeddings(layout.positions)))


class BertSelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        self.heads, self.is_causal = (
            width // config.head_size("hidden_size", "num_attention_heads"),
            config["is_decoder"],
        )
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.dropout = dropout_probability(config["attention_probs_dropout_prob"])

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.query, self.key, self.value))
        return layout.attend(
            queries, keys, values, causal=self.is_causal, dropout_p=self.dropout if self.training else 0
        )


class BertOutput(nn.Module):
    """It projects a block's result, adds the block's input, and normalizes the sum."""

    def __init__(self, config: Config, in_features: int) -> None:
        self.dense = nn.Linear(in_features, config["hidden_size"])
        self.dropout = dropout(config["hidden_dropout_prob"])
        self.LayerNorm = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])

    def forward(self, result: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(result)) + residual)


class BertAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.self, self.output = BertSelfAttention(config), BertOutput(config, config["hidden_size"])

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        return self.output(self.self(x, layout), x)


class BertIntermediate(nn.Module):
    def __init__(self, config: Config) -> None:
        self.dense = nn.Linear(config["hidden_size"], config["intermediate_size"])
        self.activation = activation(config["hidden_act"])

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.dense(x))


class BertLayer(nn.Module):
    def __init__(self, config: Config, attention: nn.Module) -> None:
        self.attention = attention
        self.intermediate, self.output = BertIntermediate(config), BertOutput(config, config["intermediate_size"])

    def forward(self, x: Tensor, layout: SequenceLayout, *bias: Tensor) -> Tensor:
        x = self.attention(x, layout, *bias)
        return self.output(self.intermediate(x), x)


class BertEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        layers = config.layers(config["num_hidden_layers"])
        self.layer = nn.ModuleList(BertLayer(config, BertAttention(config)) for _ in layers)

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        for layer in self.layer:
            x = layer(x, layout)
        return x


class BertModel(Backbone):
    def __init__(self, config: Config, embeddings: nn.Module, encoder: nn.Module, has_pooler: bool) -> None:
        self.hidden_size, self.embeddings, self.encoder = config["hidden_size"], embeddings, encoder
        self.pooler = Pooler(self.hidden_size, self.hidden_size) if has_pooler else None

    def forward(self, input_ids: Tensor, layout: SequenceLayout, **token_types: Tensor) -> Tensor:
        return self.encoder(self.embeddings(input_ids, layout, **token_types), layout)

    def pool(self, hidden: Tensor, layout: SequenceLayout | None) -> Tensor | None:
        return self.pooler(layout.first_token(hidden)) if self.pooler and layout else None


class BertClassifier(WithBackbone):
    def __init__(self, prefix: str, backbone: Backbone, dropout: nn.Dropout, classifier: LabelLayer) -> None:
        super().__init__(prefix, backbone)
        self.dropout, self.classifier = dropout, classifier

    def forward(self, layout: SequenceLayout, **inputs: Tensor) -> Tensor:
        pooled = self.backbone.pool(self.backbone(layout=layout, **inputs), layout)
        return self.classifier(self.dropout(pooled))


class BertTransform(nn.Module):
    def __init__(self, config: Config, embedding_size: int) -> None:
        self.dense = nn.Linear(config["hidden_size"], embedding_size)
        self.activation = activation(config["hidden_act"])
        self.LayerNorm = nn.LayerNorm(embedding_size, config["layer_norm_eps"])

    def forward(self, x: Tensor) -> Tensor:
        return self.LayerNorm(self.activation(self.dense(x)))


class BertPredictions(nn.Module):
    def __init__(self, config: Config, embedding_size: int) -> None:
        self.bias = nn.Parameter.empty(config["vocab_size"])  # the decoder's is tied to it
        self.transform = BertTransform(config, embedding_size)
        self.decoder = nn.Linear(embedding_size, config["vocab_size"])

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.transform(x))


class Bert(Architecture):
    """Builds BERT from a config."""

    model_types: ClassVar = {"bert": "Bert"}
    other_classes: ClassVar = {"*ForMaskedLM": "masked-lm", "*LMHeadModel": "causal-lm", "*ForPreTraining": "masked-lm"}
    prefix = "bert"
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
    tied_weights: ClassVar = {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    tied_if_missing: ClassVar[tuple[str, ...]] = ("cls.predictions.decoder.bias",)

    @classmethod
    def check(cls, config: Config) -> None:
        config.require("position_embedding_type", "absolute")

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        return super().inputs(kind) | {"token_type_ids": TOKENS}

    def backbone(self, has_pooler: bool = False) -> Backbone:
        self.config.require("is_causal", self.config["is_decoder"])
        return BertModel(self.config, self.embeddings(), BertEncoder(self.config), has_pooler)

    def embeddings(self) -> nn.Module:
        return BertEmbeddings(self.config, self.config["hidden_size"])

    def head_dropout(self) -> nn.Dropout:
        return dropout(self.config.get("classifier_dropout", self.config["hidden_dropout_prob"]))

    def base_model(self) -> nn.Module:
        return BaseModel(self.backbone(has_pooler=self.has_weight("pooler.dense.weight")))

    def for_sequence_classification(self) -> nn.Module:
        classifier = self.label_layer(self.config["hidden_size"])
        return BertClassifier(self.prefix, self.backbone(has_pooler=True), self.head_dropout(), classifier)

    def for_token_classification(self) -> nn.Module:
        classifier = self.label_layer(self.config["hidden_size"])
        return TokenClassifier(self.prefix, self.backbone(), self.head_dropout(), classifier)

    def for_question_answering(self) -> nn.Module:
        return span_scorer(self.prefix, self.backbone())

    def for_masked_lm(self) -> nn.Module:
        predictions = BertPredictions(self.config, self.config["hidden_size"])
        return MaskedLM(self.prefix, self.backbone(), "cls.predictions", predictions)

    def for_causal_lm(self) -> nn.Module:
        return self.for_masked_lm()
