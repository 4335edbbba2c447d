"""DeBERTa-v2 and v3: BERT whose attention also scores each token's content against its distance from the other."""

import math
from typing import ClassVar

import numpy as np

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, Array
from benday.models.architectures.bert import Bert, BertLayer, BertOutput, BertPredictions
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import BaseModel, MaskedLM, WithBackbone
from benday.models.pretrained.layers import (
    MOST_RELATIVE_DISTANCE,
    Backbone,
    LabelLayer,
    Pooler,
    activation,
    dropout,
    dropout_probability,
    token_embedding,
)
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout, split_heads


def _words(setting: str | list[str]) -> list[str]:
    """Return a setting that may be a list, or its items joined by bars."""
    return [word.strip() for word in setting.lower().split("|")] if isinstance(setting, str) else setting


def _log_buckets(distances: Array, buckets: int, longest: int) -> Array:
    """Return a bucket for each distance. The near ones have one each, and from there buckets grow logarithmically."""
    exact = buckets // 2

    def log(values: Array) -> Array:  # rounded as in PyTorch, since some distances lie on the edge of a bucket
        return np.asarray(np.log(values.astype(FLOAT32).astype(float)), FLOAT32)

    far = np.ceil(log(np.maximum(distances, exact) / exact) / log(np.array((longest - 1) / exact)) * (exact - 1))
    return np.where(distances <= exact, distances, exact + far.astype(np.int64))


class RelativeEmbeddings(nn.Module):
    """An embedding for each bucket of the distance from a key to a query."""

    def __init__(self, config: Config) -> None:
        longest, buckets = config.get("max_relative_positions", 0), config.get("position_buckets", 0)
        longest = longest if longest > 0 else config["max_position_embeddings"]
        per_side = buckets if buckets > 0 else longest
        self.weight = nn.Parameter.empty(2 * per_side, config["hidden_size"])
        by_distance = np.arange(MOST_RELATIVE_DISTANCE)
        if buckets > 0:
            by_distance = _log_buckets(by_distance, buckets, longest)
        #: From this distance on, all share the outermost embedding.
        self.reach = min(int(np.searchsorted(by_distance, per_side)), MOST_RELATIVE_DISTANCE - 1)
        offsets = np.arange(-self.reach, self.reach + 1)
        self.row_of_offset = np.clip(per_side - np.sign(offsets) * by_distance[np.abs(offsets)], 0, 2 * per_side - 1)

    def rows(self, layout: SequenceLayout) -> Tensor:
        """Return [queries, keys]: which embedding each pair has."""
        offsets = layout.relative_positions.clamp(-self.reach, self.reach)
        return F.tensor(self.row_of_offset)[offsets + self.reach]


class DisentangledSelfAttention(nn.Module):
    """To the usual scores it adds query times distance ("c2p"), and key times distance ("p2c")."""

    def __init__(self, config: Config) -> None:
        width, head_size = config["hidden_size"], config.head_size("hidden_size", "num_attention_heads")
        config.require("attention_head_size", head_size)
        self.heads, self.terms = width // head_size, {"c2p", "p2c"} & {*_words(config.get("pos_att_type", []))}
        self.scale = 1 / math.sqrt(head_size * (1 + len(self.terms)))
        self.query_proj, self.key_proj, self.value_proj = (nn.Linear(width, width) for _ in range(3))
        has_own = config["relative_attention"] and not config.get("share_att_key")
        self.pos_key_proj = nn.Linear(width, width) if has_own and "c2p" in self.terms else None
        self.pos_query_proj = nn.Linear(width, width) if has_own and "p2c" in self.terms else None
        self.pos_dropout = dropout(config["hidden_dropout_prob"])
        self.dropout = dropout_probability(config["attention_probs_dropout_prob"])

    def _scores(self, tokens: Tensor, distances: Tensor, rows: Tensor) -> Tensor:
        """Return [batch, heads, tokens, others]: each token times the embedding of its distance from another."""
        by_bucket = split_heads(tokens, self.heads) @ split_heads(distances[None] * self.scale, self.heads).transpose(
            2, 3
        )
        return by_bucket.gather(3, rows.expand(tokens.shape[0], self.heads, -1, -1))

    def _bias(self, queries: Tensor, keys: Tensor, embeddings: Tensor, rows: Tensor) -> Tensor:
        embeddings, terms = self.pos_dropout(embeddings), []
        if "c2p" in self.terms:
            terms.append(self._scores(queries, (self.pos_key_proj or self.key_proj)(embeddings), rows))
        if "p2c" in self.terms:
            by_key = self._scores(keys, (self.pos_query_proj or self.query_proj)(embeddings), rows.t())
            terms.append(by_key.transpose(2, 3))
        return sum(terms[1:], terms[0])

    def forward(self, x: Tensor, layout: SequenceLayout, *relative: Tensor) -> Tensor:
        """`relative` holds the embeddings of distances and their `rows`, if the model has them."""
        queries, keys, values = self.query_proj(x), self.key_proj(x), self.value_proj(x)
        bias = self._bias(layout.unpack(queries), layout.unpack(keys), *relative) if relative and self.terms else None
        queries, keys, values = (split_heads(projected, self.heads) for projected in (queries, keys, values))
        dropout_p = self.dropout if self.training else 0
        return layout.attend(queries, keys, values, bias=bias, scale=self.scale, dropout_p=dropout_p)


class DebertaAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.self, self.output = DisentangledSelfAttention(config), BertOutput(config, config["hidden_size"])

    def forward(self, x: Tensor, layout: SequenceLayout, *relative: Tensor) -> Tensor:
        return self.output(self.self(x, layout, *relative), x)


class DebertaConvolution(nn.Module):
    """It adds a convolution of the embeddings to the first layer's result."""

    def __init__(self, config: Config) -> None:
        width, size = config["hidden_size"], config["conv_kernel_size"]
        self.conv = nn.Conv1d(width, width, size, padding=(size - 1) // 2, groups=config.get("conv_groups", 1))
        self.activation = activation(config.get("conv_act", "tanh"))
        self.dropout = dropout(config["hidden_dropout_prob"])
        self.LayerNorm = nn.LayerNorm(width, config["layer_norm_eps"])

    def forward(self, embeddings: Tensor, result: Tensor, layout: SequenceLayout) -> Tensor:
        rows = layout.unpack(layout.without_padding(embeddings))
        convolved = layout.pack(self.conv(rows.transpose(1, 2)).transpose(1, 2))
        return self.LayerNorm(result + self.activation(self.dropout(convolved)))


class DebertaEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        layers = config.layers(config["num_hidden_layers"])
        self.layer = nn.ModuleList(BertLayer(config, DebertaAttention(config)) for _ in layers)
        self.rel_embeddings = RelativeEmbeddings(config) if config["relative_attention"] else None
        is_normalized = "layer_norm" in _words(config.get("norm_rel_ebd", "none"))
        self.LayerNorm = (
            nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"]) if is_normalized else nn.Identity()
        )
        self.conv = DebertaConvolution(config) if config.get("conv_kernel_size", 0) > 0 else None

    def forward(self, embeddings: Tensor, layout: SequenceLayout) -> Tensor:
        table = self.rel_embeddings
        relative = (self.LayerNorm(table.weight), table.rows(layout)) if table else ()
        x = embeddings
        for number, layer in enumerate(self.layer):
            x = layer(x, layout, *relative)
            if number == 0 and self.conv:
                x = self.conv(embeddings, x, layout)
        return x


class DebertaEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        hidden_size, token_types = config["hidden_size"], config["type_vocab_size"]
        width = config.get("embedding_size", hidden_size)
        self.word_embeddings = token_embedding(config["vocab_size"], width, config["pad_token_id"])
        has_positions = config["position_biased_input"]
        self.position_embeddings = nn.Embedding(config["max_position_embeddings"], width) if has_positions else None
        self.token_type_embeddings = nn.Embedding(token_types, width) if token_types else None
        self.embed_proj = nn.Linear(width, hidden_size, bias=False) if width != hidden_size else nn.Identity()
        self.LayerNorm = nn.LayerNorm(hidden_size, config["layer_norm_eps"])
        self.dropout = dropout(config["hidden_dropout_prob"])

    def forward(self, input_ids: Tensor, layout: SequenceLayout, token_type_ids: Tensor | None = None) -> Tensor:
        x = self.word_embeddings(input_ids)
        if self.position_embeddings:
            x = x + self.position_embeddings(layout.positions)
        if self.token_type_embeddings:
            x = x + self.token_type_embeddings(token_type_ids)
        return self.dropout(self.LayerNorm(self.embed_proj(x)))


class DebertaModel(Backbone):
    def __init__(self, config: Config) -> None:
        self.hidden_size = config["hidden_size"]
        self.embeddings, self.encoder = DebertaEmbeddings(config), DebertaEncoder(config)

    def forward(self, input_ids: Tensor, layout: SequenceLayout, **token_types: Tensor) -> Tensor:
        return self.encoder(self.embeddings(input_ids, layout, **token_types), layout)


class DebertaClassifier(WithBackbone):
    """Classifies a text by its first token."""

    def __init__(self, prefix: str, backbone: Backbone, config: Config, classifier: LabelLayer) -> None:
        super().__init__(prefix, backbone)
        config.require("pooler_hidden_size", backbone.hidden_size)
        self.pooler_dropout = dropout(config["pooler_dropout"])
        self.pooler = Pooler(backbone.hidden_size, backbone.hidden_size, activation(config["pooler_hidden_act"]))
        self.dropout, self.classifier = dropout(config.get("cls_dropout", config["hidden_dropout_prob"])), classifier

    def forward(self, layout: SequenceLayout, **inputs: Tensor) -> Tensor:
        first_token = layout.first_token(self.backbone(layout=layout, **inputs))
        return self.classifier(self.dropout(self.pooler(self.pooler_dropout(first_token))))


class Deberta(Bert):
    """Builds DeBERTa-v2 from a config. DeBERTa-v3 has the same one."""

    model_types: ClassVar = {"deberta-v2": "DebertaV2"}
    other_classes: ClassVar = {}
    missing_heads = ("causal-lm",)
    prefix = "deberta"
    defaults: ClassVar = {
        **Bert.defaults,
        "vocab_size": 128100,
        "hidden_size": 1536,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "intermediate_size": 6144,
        "type_vocab_size": 0,
        "layer_norm_eps": 1e-7,
        "relative_attention": False,
        "position_biased_input": True,
        "pooler_dropout": 0.0,
        "pooler_hidden_act": "gelu",
    }
    spare_weights = r"^(lm_predictions|mask_predictions|embeddings\.(position_embeddings|word_embeddings\._weight))"

    def max_positions(self) -> int | None:
        return super().max_positions() if self.config["position_biased_input"] else None

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        return super().inputs(kind) if self.config["type_vocab_size"] else Architecture.inputs(self, kind)

    def backbone(self, has_pooler: bool = False) -> Backbone:
        self.config.require("is_decoder", False)
        return DebertaModel(self.config)

    def head_dropout(self) -> nn.Dropout:
        return dropout(self.config["hidden_dropout_prob"])

    def base_model(self) -> nn.Module:
        return BaseModel(self.backbone())

    def for_sequence_classification(self) -> nn.Module:
        return DebertaClassifier(
            self.prefix, self.backbone(), self.config, self.label_layer(self.config["hidden_size"])
        )

    def for_masked_lm(self) -> nn.Module:
        self.config.require("legacy", True)
        predictions = BertPredictions(self.config, self.config.get("embedding_size", self.config["hidden_size"]))
        return MaskedLM(self.prefix, self.backbone(), "cls.predictions", predictions)
