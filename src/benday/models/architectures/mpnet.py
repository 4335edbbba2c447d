"""MPNet: RoBERTa with no token types, and a bias by relative position that all layers share."""

from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.models.architectures.bert import BertLayer, BertModel
from benday.models.architectures.roberta import Roberta, RobertaEmbeddings
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import Backbone, RelativePositionBias, dropout, dropout_probability
from benday.nn import Tensor
from benday.nn.sequences.layout import SequenceLayout, split_heads

#: transformers takes these as they are, whatever the config says.
PADDING_ID, BUCKETS, MAX_DISTANCE = 1, 32, 128


class MPNetSelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        self.heads = width // config.head_size("hidden_size", "num_attention_heads")
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.dropout = dropout_probability(config["attention_probs_dropout_prob"])

    def forward(self, x: Tensor, layout: SequenceLayout, bias: Tensor) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.q, self.k, self.v))
        return self.o(layout.attend(queries, keys, values, bias=bias, dropout_p=self.dropout if self.training else 0))


class MPNetAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.attn, self.dropout = MPNetSelfAttention(config), dropout(config["hidden_dropout_prob"])
        self.LayerNorm = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])

    def forward(self, x: Tensor, layout: SequenceLayout, bias: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.attn(x, layout, bias)) + x)


class MPNetEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        rows, heads = config["relative_attention_num_buckets"], config["num_attention_heads"]
        self.relative_attention_bias = RelativePositionBias(rows, heads, BUCKETS, MAX_DISTANCE, bidirectional=True)
        layers = config.layers(config["num_hidden_layers"])
        self.layer = nn.ModuleList(BertLayer(config, MPNetAttention(config)) for _ in layers)

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        bias = self.relative_attention_bias(layout.relative_positions)
        for layer in self.layer:
            x = layer(x, layout, bias)
        return x


class MPNet(Roberta):
    """Builds MPNet from a config."""

    model_types: ClassVar = {"mpnet": "MPNet"}
    missing_heads = ("causal-lm",)
    prefix = "mpnet"
    defaults: ClassVar = {**Roberta.defaults, "vocab_size": 30527, "relative_attention_num_buckets": BUCKETS}

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        return Architecture.inputs(self, kind)

    def backbone(self, has_pooler: bool = False) -> Backbone:
        self.config.require("is_decoder", False)
        self.config.require("is_causal", False)
        embeddings = RobertaEmbeddings(self.config, PADDING_ID, token_types=0)
        return BertModel(self.config, embeddings, MPNetEncoder(self.config), has_pooler)

    def head_dropout(self) -> nn.Dropout:
        return dropout(self.config["hidden_dropout_prob"])
