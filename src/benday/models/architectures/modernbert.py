"""ModernBERT: normalization first, rotary positions, a gated feed-forward layer, and windows in most layers."""

from collections.abc import Mapping
from typing import ClassVar

from benday import nn
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import SPAN_OUTPUTS, MaskedLM, SpanScorer, WithBackbone, mean_of_tokens
from benday.models.pretrained.layers import Backbone, LabelLayer, activation, dropout, token_embedding
from benday.models.pretrained.rotary import FULL, SLIDING, RotaryEmbedding, layer_type, rotary_settings
from benday.nn import Tensor
from benday.nn.module import UNNAMED
from benday.nn.sequences.layout import SequenceLayout, split_heads
from benday.nn.sequences.rope import Rotation


def _norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], config["norm_eps"], bias=config["norm_bias"])


class ModernBertEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        self.tok_embeddings = token_embedding(config["vocab_size"], config["hidden_size"], config["pad_token_id"])
        self.norm, self.drop = _norm(config), dropout(config["embedding_dropout"])

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.drop(self.norm(self.tok_embeddings(input_ids)))


class ModernBertAttention(nn.Module):
    def __init__(self, config: Config, layer_type: str) -> None:
        width, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.window = config["local_attention"] // 2 if layer_type == SLIDING else None
        self.Wqkv = nn.Linear(width, 3 * width, config["attention_bias"])
        self.Wo = nn.Linear(width, width, config["attention_bias"])
        self.out_drop = dropout(config["attention_dropout"])

    def forward(self, x: Tensor, rope: Rotation, layout: SequenceLayout) -> Tensor:
        queries, keys, values = (split_heads(part, self.heads) for part in self.Wqkv(x).chunk(3, -1))
        dropout_p = self.out_drop.p if self.training else 0
        mixed = layout.attend(rope(queries), rope(keys), values, window=self.window, dropout_p=dropout_p)
        return self.out_drop(self.Wo(mixed))


class ModernBertMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.Wi, self.Wo = nn.Linear(width, 2 * inner, config["mlp_bias"]), nn.Linear(inner, width, config["mlp_bias"])
        self.activation, self.drop = activation(config["hidden_activation"]), dropout(config["mlp_dropout"])

    def forward(self, x: Tensor) -> Tensor:
        features, gate = self.Wi(x).chunk(2, -1)
        return self.Wo(self.drop(self.activation(features) * gate))


class ModernBertLayer(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        self.layer_type = layer_type(config, layer, is_other=layer % config["global_attn_every_n_layers"])
        self.attn_norm = _norm(config) if layer else nn.Identity()  # the embeddings have just been normalized
        self.attn = ModernBertAttention(config, self.layer_type)
        self.mlp_norm, self.mlp = _norm(config), ModernBertMLP(config)

    def forward(self, x: Tensor, ropes: Mapping[str, Rotation], layout: SequenceLayout) -> Tensor:
        x = x + self.attn(self.attn_norm(x), ropes[self.layer_type], layout)
        return x + self.mlp(self.mlp_norm(x))


class ModernBertModel(Backbone):
    def __init__(self, config: Config) -> None:
        self.hidden_size, head_size = config["hidden_size"], config.head_size("hidden_size", "num_attention_heads")
        thetas = {
            FULL: config["global_rope_theta"],
            SLIDING: config.get("local_rope_theta", config["global_rope_theta"]),
        }
        self.rotary = {
            kind: RotaryEmbedding(head_size, rotary_settings(config, kind, theta), config["max_position_embeddings"])
            for kind, theta in thetas.items()
        }
        self.embeddings = ModernBertEmbeddings(config)
        self.layers = nn.ModuleList(
            ModernBertLayer(config, layer) for layer in config.layers(config["num_hidden_layers"])
        )
        self.final_norm = _norm(config)

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        x, ropes = self.embeddings(input_ids), {kind: rotary.at(layout) for kind, rotary in self.rotary.items()}
        for layer in self.layers:
            x = layer(x, ropes, layout)
        return self.final_norm(x)


class ModernBertHead(nn.Module):
    def __init__(self, config: Config) -> None:
        self.dense = nn.Linear(config["hidden_size"], config["hidden_size"], config["classifier_bias"])
        self.activation, self.norm = activation(config["classifier_activation"]), _norm(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(x)))


class ModernBertClassifier(WithBackbone):
    """`pooling` is "cls" or "mean" for a text, and None to classify each token."""

    def __init__(self, prefix: str, config: Config, classifier: LabelLayer, pooling: str | None) -> None:
        super().__init__(prefix, ModernBertModel(config))
        self.head, self.drop = ModernBertHead(config), dropout(config["classifier_dropout"])
        self.classifier, self.pooling = classifier, pooling

    def forward(self, input_ids: Tensor, layout: SequenceLayout) -> Tensor:
        x = self.backbone(input_ids, layout)
        if self.pooling:
            x = mean_of_tokens(x, layout) if self.pooling == "mean" else layout.first_token(x)
        logits = self.classifier(self.drop(self.head(x)))
        return logits if self.pooling else layout.unpack(logits)


class ModernBert(Architecture):
    """Builds ModernBERT from a config."""

    model_types: ClassVar = {"modernbert": "ModernBert"}
    defaults: ClassVar = {
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "pad_token_id": 50283,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls",
        **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
        **dict.fromkeys(("attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout"), 0.0),
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
        **dict.fromkeys(("decoder_bias", "tie_word_embeddings"), True),
    }
    tied_weights: ClassVar = {"decoder.weight": "embeddings.tok_embeddings.weight"}

    @classmethod
    def check(cls, config: Config) -> None:
        config.require("is_causal", False)

    def backbone(self) -> Backbone:
        return ModernBertModel(self.config)

    def for_sequence_classification(self) -> nn.Module:
        self.config.require("classifier_pooling", "cls", "mean")
        classifier = self.label_layer(self.config["hidden_size"])
        return ModernBertClassifier(self.prefix, self.config, classifier, self.config.get("classifier_pooling", "cls"))

    def for_token_classification(self) -> nn.Module:
        return ModernBertClassifier(self.prefix, self.config, self.label_layer(self.config["hidden_size"]), None)

    def for_question_answering(self) -> nn.Module:
        outputs = LabelLayer(self.config["hidden_size"], len(SPAN_OUTPUTS))
        return SpanScorer(ModernBertClassifier(self.prefix, self.config, outputs, None))

    def for_masked_lm(self) -> nn.Module:
        decoder = nn.Linear(self.config["hidden_size"], self.config["vocab_size"], self.config["decoder_bias"])
        head = nn.Sequential({"head": ModernBertHead(self.config), "decoder": decoder})
        return MaskedLM(self.prefix, self.backbone(), UNNAMED, head)
