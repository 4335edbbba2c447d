"""T5, its gated form, and mT5: RMS normalization, no biases, and a bias by relative position in each stack."""

from collections.abc import Callable
from typing import Any, ClassVar

from benday import nn
from benday.models.pretrained.architecture import EncoderDecoder
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import BaseModel, Seq2SeqLM, TokenClassifier
from benday.models.pretrained.layers import (
    Backbone,
    Encoded,
    RelativePositionBias,
    activation,
    dropout,
    dropout_probability,
)
from benday.nn import Tensor
from benday.nn.module import UNNAMED
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads


def _norm(config: Config) -> nn.RMSNorm:
    return nn.RMSNorm(config["d_model"], float(config["layer_norm_epsilon"]))


class T5Attention(nn.Module):
    """Its scores are not scaled."""

    def __init__(self, config: Config) -> None:
        width, inner = config["d_model"], config["num_heads"] * config["d_kv"]
        self.heads, self.dropout = config["num_heads"], dropout_probability(config["dropout_rate"])
        self.q, self.k, self.v = (nn.Linear(width, inner, bias=False) for _ in range(3))
        self.o = nn.Linear(inner, width, bias=False)

    def project(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.q(x), self.k(source), self.v(source)
        return split_heads(queries, self.heads), split_heads(keys, self.heads), split_heads(values, self.heads)


class T5SelfAttention(T5Attention):
    def __init__(self, config: Config, is_decoder: bool, is_first: bool) -> None:
        """The first layer holds the position bias, which all layers of its stack use."""
        super().__init__(config)
        self.is_causal = is_decoder
        if is_first:
            buckets, distance = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]
            self.relative_attention_bias = RelativePositionBias(buckets, self.heads, buckets, distance, not is_decoder)

    def forward(self, x: Tensor, layout: SequenceLayout, bias: Tensor, cache: Cache | None) -> Tensor:
        queries, keys, values = self.project(x, x)
        if cache:
            keys, values = cache.append(keys, values)
        dropout_p = self.dropout if self.training else 0
        return self.o(
            layout.attend(queries, keys, values, causal=self.is_causal, bias=bias, scale=1, dropout_p=dropout_p)
        )


class T5CrossAttention(T5Attention):
    def forward(self, x: Tensor, encoded: Encoded, cache: Cache | None) -> Tensor:
        queries, keys, values = self.project(x, encoded.hidden)
        if cache:
            keys, values = cache.keep(keys, values)
        dropout_p = self.dropout if self.training else 0
        return self.o(encoded.layout.cross_attend(queries, keys, values, scale=1, dropout_p=dropout_p))


class T5FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        form, width, inner = config["feed_forward_proj"], config["d_model"], config["d_ff"]
        self.is_gated = config.get("is_gated_act", form.startswith("gated-"))
        self.activation = activation(
            config.get("dense_act_fn", "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-"))
        )
        if self.is_gated:
            self.wi_0, self.wi_1 = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        else:
            self.wi = nn.Linear(width, inner, bias=False)
        self.dropout, self.wo = dropout(config["dropout_rate"]), nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activation(self.wi_0(x)) * self.wi_1(x) if self.is_gated else self.activation(self.wi(x))
        return self.wo(self.dropout(inner))


class T5Residual(nn.Module):
    """It normalizes its input, gives that to a sublayer under the attribute `name`, and adds the result."""

    def __init__(self, config: Config, name: str, sublayer: nn.Module) -> None:
        self.layer_norm, self.dropout, self.sublayer_name = _norm(config), dropout(config["dropout_rate"]), name
        self.add_module(name, sublayer)

    def forward(self, x: Tensor, *arguments: object) -> Tensor:
        return x + self.dropout(getattr(self, self.sublayer_name)(self.layer_norm(x), *arguments))


class T5Block(nn.Module):
    def __init__(self, config: Config, is_decoder: bool, is_first: bool) -> None:
        self.layer = nn.ModuleList([T5Residual(config, "SelfAttention", T5SelfAttention(config, is_decoder, is_first))])
        if is_decoder:
            self.layer.append(T5Residual(config, "EncDecAttention", T5CrossAttention(config)))
        self.layer.append(T5Residual(config, "DenseReluDense", T5FeedForward(config)))

    def forward(
        self, x: Tensor, layout: SequenceLayout, bias: Tensor, encoded: Encoded | None, cache: Cache | None
    ) -> Tensor:
        x = self.layer[0](x, layout, bias, cache)
        if encoded:
            x = self.layer[1](x, encoded, cache)
        result: Tensor = self.layer[-1](x)
        return result


class T5Stack(nn.Module):
    def __init__(self, config: Config, embed_tokens: nn.Embedding, layers: int, is_decoder: bool) -> None:
        self.embed_tokens, self.dropout = embed_tokens, dropout(config["dropout_rate"])
        self.block = nn.ModuleList(T5Block(config, is_decoder, layer == 0) for layer in config.layers(layers))
        self.final_layer_norm = _norm(config)

    def forward(
        self, input_ids: Tensor, layout: SequenceLayout, encoded: Encoded | None = None, cache: Cache | None = None
    ) -> Tensor:
        x = self.dropout(self.embed_tokens(input_ids))
        bias = self.block[0].layer[0].SelfAttention.relative_attention_bias(layout.relative_positions)
        for block in self.block:
            x = block(x, layout, bias, encoded, cache)
        return self.dropout(self.final_layer_norm(x))


class T5Model(Backbone):
    def __init__(self, config: Config, has_weight: Callable[[str], bool], has_decoder: bool) -> None:
        """A stack has an embedding of its own only if the checkpoint has one for it."""
        self.hidden_size = config["d_model"]
        self.shared = nn.Embedding(config["vocab_size"], self.hidden_size)

        def stack(side: str, layers: int) -> T5Stack:
            is_own = has_weight(f"{side}.embed_tokens.weight")
            embedding = nn.Embedding(config["vocab_size"], self.hidden_size) if is_own else self.shared
            return T5Stack(config, embedding, layers, is_decoder=side == "decoder")

        self.encoder = stack("encoder", config["num_layers"])
        self.decoder = stack("decoder", config.get("num_decoder_layers", config["num_layers"])) if has_decoder else None

    def forward(
        self,
        input_ids: Tensor,
        layout: SequenceLayout,
        decoder_input_ids: Tensor | None = None,
        decoder_layout: SequenceLayout | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        hidden = self.encoder(input_ids, layout)
        return (
            self.decoder(decoder_input_ids, decoder_layout, Encoded(hidden, layout), cache) if self.decoder else hidden
        )


class T5(EncoderDecoder):
    """Builds T5 from a config."""

    model_types: ClassVar = {"t5": "T5"}
    other_classes: ClassVar = {"*ForConditionalGeneration": "seq2seq-lm", "*WithLMHeadModel": "seq2seq-lm"}
    prefix = "transformer"
    overflows_float16 = True
    defaults: ClassVar = {
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "pad_token_id": 0,
        "eos_token_id": 1,
        "classifier_dropout": 0.0,
        "tie_word_embeddings": True,
    }
    tied_if_equal = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    tied_weights: ClassVar = dict.fromkeys((*tied_if_equal, "lm_head.weight"), "shared.weight")

    def backbone(self, has_decoder: bool = True) -> Backbone:
        self.config.require("is_decoder", False)
        return T5Model(self.config, self.has_weight, has_decoder)

    def implied_settings(self) -> dict[str, Any]:
        """Older configs say by not tying the head that its input is not scaled either."""
        return {"scale_decoder_outputs": self.config.get("scale_decoder_outputs", self.config["tie_word_embeddings"])}

    def encoder_model(self) -> nn.Module:
        return BaseModel(self.backbone(has_decoder=False))

    def for_token_classification(self) -> nn.Module:
        head_dropout, classifier = dropout(self.config["classifier_dropout"]), self.label_layer(self.config["d_model"])
        return TokenClassifier(self.prefix, self.backbone(has_decoder=False), head_dropout, classifier)

    def for_seq2seq_lm(self) -> nn.Module:
        scale = self.config["d_model"] ** -0.5 if self.implied_settings().get("scale_decoder_outputs") else 1
        return Seq2SeqLM(UNNAMED, self.backbone(), self.config["vocab_size"], scale)


class MT5(T5):
    """Builds mT5 from a config. It never scales the input of its head."""

    model_types: ClassVar = {"mt5": "MT5"}
    other_classes: ClassVar = {}
    defaults: ClassVar = {
        **T5.defaults,
        "vocab_size": 250112,
        "d_ff": 1024,
        "num_layers": 8,
        "num_heads": 6,
        "feed_forward_proj": "gated-gelu",
    }

    def implied_settings(self) -> dict[str, Any]:
        return {}
