"""BART: two stacks like BERT's, the second of which also attends to the first."""

from typing import Any, ClassVar

from benday import nn
from benday.models.pretrained.architecture import EncoderDecoder
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import Seq2SeqLM
from benday.models.pretrained.layers import (
    Backbone,
    Encoded,
    LayerDrop,
    activation,
    dropout,
    dropout_probability,
    token_embedding,
)
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads

#: The table of positions starts with so many rows that no token uses.
POSITION_OFFSET = 2


class BartAttention(nn.Module):
    def __init__(self, config: Config, side: str, has_key_bias: bool) -> None:
        width = config["d_model"]
        self.heads = width // config.head_size("d_model", f"{side}_attention_heads")
        self.q_proj, self.k_proj = nn.Linear(width, width), nn.Linear(width, width, has_key_bias)
        self.v_proj, self.out_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.dropout, self.is_causal = dropout_probability(config["attention_dropout"]), side == "decoder"

    def project(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.q_proj(x), self.k_proj(source), self.v_proj(source)
        return split_heads(queries, self.heads), split_heads(keys, self.heads), split_heads(values, self.heads)

    def forward(self, x: Tensor, layout: SequenceLayout, cache: Cache | None = None) -> Tensor:
        queries, keys, values = self.project(x, x)
        if cache:
            keys, values = cache.append(keys, values)
        dropout_p = self.dropout if self.training else 0
        return self.out_proj(layout.attend(queries, keys, values, causal=self.is_causal, dropout_p=dropout_p))


class BartCrossAttention(BartAttention):
    def forward(self, x: Tensor, encoded: Encoded, cache: Cache | None = None) -> Tensor:  # type: ignore[override]
        queries, keys, values = self.project(x, encoded.hidden)
        if cache:
            keys, values = cache.keep(keys, values)
        dropout_p = self.dropout if self.training else 0
        return self.out_proj(encoded.layout.cross_attend(queries, keys, values, dropout_p=dropout_p))


class BartLayer(nn.Module):
    has_key_bias = True

    def __init__(self, config: Config, side: str) -> None:
        width, inner = config["d_model"], config[f"{side}_ffn_dim"]
        self.self_attn, self.self_attn_layer_norm = BartAttention(config, side, self.has_key_bias), nn.LayerNorm(width)
        if side == "decoder":
            self.encoder_attn = BartCrossAttention(config, side, self.has_key_bias)
            self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2, self.final_layer_norm = (
            nn.Linear(width, inner),
            nn.Linear(inner, width),
            nn.LayerNorm(width),
        )
        self.activation = activation(config["activation_function"])
        self.dropout, self.activation_dropout = dropout(config["dropout"]), dropout(config["activation_dropout"])

    def forward(self, x: Tensor, layout: SequenceLayout, encoded: Encoded | None, cache: Cache | None) -> Tensor:
        x = self.self_attn_layer_norm(x + self.dropout(self.self_attn(x, layout, cache)))
        if encoded:
            x = self.encoder_attn_layer_norm(x + self.dropout(self.encoder_attn(x, encoded, cache)))
        inner = self.activation_dropout(self.activation(self.fc1(x)))
        return self.final_layer_norm(x + self.dropout(self.fc2(inner)))


class BartStack(nn.Module):
    """The encoder or the decoder, as `side` says."""

    embed_positions: nn.Module

    def __init__(self, config: Config, side: str) -> None:
        width = config["d_model"]
        self.embedding_scale = width**0.5 if config["scale_embedding"] else 1
        self.embed_tokens = token_embedding(config["vocab_size"], width, config["pad_token_id"])
        self.add_positions(config)
        self.dropout = dropout(config["dropout"])
        self.layers = nn.ModuleList(BartLayer(config, side) for _ in config.layers(config[f"{side}_layers"]))
        self.layerdrop = LayerDrop(config[f"{side}_layerdrop"])

    def add_positions(self, config: Config) -> None:
        """Add the layers that `with_positions` calls."""
        self.embed_positions = nn.Embedding(config["max_position_embeddings"] + POSITION_OFFSET, config["d_model"])
        self.layernorm_embedding = nn.LayerNorm(config["d_model"])

    def with_positions(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        return self.layernorm_embedding(embeddings + self.embed_positions(positions + POSITION_OFFSET))

    def forward(
        self, input_ids: Tensor, layout: SequenceLayout, encoded: Encoded | None = None, cache: Cache | None = None
    ) -> Tensor:
        x = self.dropout(self.with_positions(self.embed_tokens(input_ids) * self.embedding_scale, layout.positions))
        for layer in self.layers:
            x = self.layerdrop(x, layer(x, layout, encoded, cache))
        return x


class BartModel(Backbone):
    def __init__(self, config: Config, stack: type[BartStack] = BartStack) -> None:
        self.hidden_size = config["d_model"]
        self.shared = nn.Embedding(config["vocab_size"], self.hidden_size)  # the stacks' embeddings are tied to it
        self.encoder, self.decoder = stack(config, "encoder"), stack(config, "decoder")

    def forward(
        self,
        input_ids: Tensor,
        layout: SequenceLayout,
        decoder_input_ids: Tensor,
        decoder_layout: SequenceLayout,
        cache: Cache | None = None,
    ) -> Tensor:
        encoded = Encoded(self.encoder(input_ids, layout), layout)
        return self.decoder(decoder_input_ids, decoder_layout, encoded, cache)


class BartLM(Seq2SeqLM):
    def __init__(self, prefix: str, backbone: Backbone, vocab_size: int, has_bias: bool) -> None:
        super().__init__(prefix, backbone, vocab_size)
        self.final_logits_bias, self.has_bias = nn.Buffer.empty(1, vocab_size), has_bias

    def forward(self, decoder_layout: SequenceLayout, **inputs: Any) -> Tensor:
        logits = super().forward(decoder_layout, **inputs)
        return logits + self.final_logits_bias if self.has_bias else logits


class Bart(EncoderDecoder):
    """Builds BART from a config."""

    model_types: ClassVar = {"bart": "Bart"}
    defaults: ClassVar = {
        "vocab_size": 50265,
        "max_position_embeddings": 1024,
        "activation_function": "gelu",
        "d_model": 1024,
        "dropout": 0.1,
        "scale_embedding": False,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
        "num_labels": 3,
        "tie_word_embeddings": True,
        **dict.fromkeys(("attention_dropout", "activation_dropout", "classifier_dropout"), 0.0),
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in {"layers": 12, "ffn_dim": 4096, "attention_heads": 16, "layerdrop": 0.0}.items()
        },
    }
    tied_if_missing = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    tied_weights: ClassVar = dict.fromkeys((*tied_if_missing, "lm_head.weight"), "shared.weight")
    optional_buffers = ("final_logits_bias",)

    def backbone(self) -> Backbone:
        for key in ("normalize_before", "add_final_layer_norm", "static_position_embeddings", "is_decoder"):
            self.config.require(key, False)
        self.config.require("normalize_embedding", True)
        return BartModel(self.config)

    def for_seq2seq_lm(self) -> nn.Module:
        return BartLM(self.prefix, self.backbone(), self.config["vocab_size"], self.has_weight("final_logits_bias"))
