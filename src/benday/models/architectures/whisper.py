"""Whisper: an encoder of 30 seconds of log-mel features, and a decoder of text. Its layers normalize first."""

from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import FLOAT32
from benday.models.architectures.bart import BartLayer
from benday.models.pretrained import spec_augment
from benday.models.pretrained.architecture import TARGET_TOKENS, Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import WithBackbone
from benday.models.pretrained.layers import Backbone, Encoded, LabelLayer, LayerDrop, dropout, token_embedding
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout

FRAMES_PER_POSITION = 2


class WhisperLayer(BartLayer):
    has_key_bias = False

    def forward(self, x: Tensor, layout: SequenceLayout, encoded: Encoded | None, cache: Cache | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), layout, cache))
        if encoded:
            x = x + self.dropout(self.encoder_attn(self.encoder_attn_layer_norm(x), encoded, cache))
        inner = self.activation_dropout(self.activation(self.fc1(self.final_layer_norm(x))))
        return x + self.dropout(self.fc2(inner))


class WhisperStack(Backbone):
    """What the encoder and the decoder have in common."""

    def __init__(self, config: Config, side: str, positions: int) -> None:
        self.hidden_size = config["d_model"]
        self.embed_positions = nn.Embedding(positions, self.hidden_size)
        self.dropout, self.layerdrop = dropout(config["dropout"]), LayerDrop(config[f"{side}_layerdrop"])
        self.layers = nn.ModuleList(WhisperLayer(config, side) for _ in config.layers(config[f"{side}_layers"]))
        self.layer_norm = nn.LayerNorm(self.hidden_size)

    def through_layers(
        self, x: Tensor, layout: SequenceLayout, encoded: Encoded | None = None, cache: Cache | None = None
    ) -> Tensor:
        x = self.dropout(x + self.embed_positions(layout.positions))
        for layer in self.layers:
            x = self.layerdrop(x, layer(x, layout, encoded, cache))
        return self.layer_norm(x)


class WhisperEncoder(WhisperStack):
    def __init__(self, config: Config) -> None:
        super().__init__(config, "encoder", config["max_source_positions"])
        self.embed_positions.weight.requires_grad = False  # they are sinusoids
        self.conv1 = nn.Conv1d(config["num_mel_bins"], self.hidden_size, 3, padding=1)
        self.conv2 = nn.Conv1d(self.hidden_size, self.hidden_size, 3, FRAMES_PER_POSITION, padding=1)

    def forward(self, input_features: Tensor) -> Tensor:
        x = F.gelu(self.conv2(F.gelu(self.conv1(input_features)))).transpose(1, 2)
        return self.through_layers(x, SequenceLayout(x.shape[1]))


class WhisperDecoder(WhisperStack):
    def __init__(self, config: Config) -> None:
        super().__init__(config, "decoder", config["max_target_positions"])
        self.embed_tokens = token_embedding(config["vocab_size"], self.hidden_size, config["pad_token_id"])

    def forward(self, input_ids: Tensor, layout: SequenceLayout, encoded: Encoded, cache: Cache | None) -> Tensor:
        return self.through_layers(self.embed_tokens(input_ids), layout, encoded, cache)


class WhisperModel(Backbone):
    def __init__(self, config: Config) -> None:
        self.hidden_size, self.spec_augment = config["d_model"], spec_augment.SpecAugment(config)
        self.encoder, self.decoder = WhisperEncoder(config), WhisperDecoder(config)

    def forward(
        self,
        input_features: Tensor,
        decoder_input_ids: Tensor,
        decoder_layout: SequenceLayout | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        hidden = self.encoder(self.spec_augment(input_features.transpose(1, 2)).transpose(1, 2))
        layout = decoder_layout or SequenceLayout(decoder_input_ids.shape[1])
        encoded = Encoded(hidden, SequenceLayout(hidden.shape[1]))
        return layout.tokens_to_score(self.decoder(decoder_input_ids, layout, encoded, cache))


class WhisperLM(WithBackbone):
    def __init__(self, prefix: str, backbone: Backbone, vocab_size: int) -> None:
        super().__init__(prefix, backbone)
        self.proj_out = nn.Linear(backbone.hidden_size, vocab_size, bias=False)

    def forward(self, **inputs: Tensor | SequenceLayout | Cache) -> Tensor:
        return self.proj_out(self.backbone(**inputs))


class WhisperClassifier(WithBackbone):
    """Classifies a clip by the mean of the encoder's frames, its silent end included."""

    def __init__(self, encoder: WhisperEncoder, classifier: LabelLayer) -> None:
        super().__init__("encoder", encoder)
        self.projector, self.classifier = nn.Linear(encoder.hidden_size, classifier.in_features), classifier

    def forward(self, input_features: Tensor) -> Tensor:
        return self.classifier(self.projector(self.backbone(input_features).mean(1)))


class Whisper(Architecture):
    """Builds Whisper from a config."""

    model_types: ClassVar = {"whisper": "Whisper"}
    defaults: ClassVar = {
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "activation_function": "gelu",
        "pad_token_id": 50256,
        "eos_token_id": 50256,
        "decoder_start_token_id": 50257,
        "classifier_proj_size": 256,
        "apply_spec_augment": False,
        "tie_word_embeddings": True,
        **spec_augment.DEFAULTS,
        **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.0),
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in {"layers": 4, "ffn_dim": 1536, "attention_heads": 6, "layerdrop": 0.0}.items()
        },
    }
    tied_weights: ClassVar = {"proj_out.weight": "decoder.embed_tokens.weight"}
    spare_weights = r"^(proj_out|projector)\."
    has_kv_cache = True

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        shape = "batch", self.config["num_mel_bins"], FRAMES_PER_POSITION * self.config["max_source_positions"]
        targets = {} if kind == "audio-classification" else {"decoder_input_ids": TARGET_TOKENS}
        return {"input_features": Signature(FLOAT32, shape), **targets}

    def max_positions(self) -> int:
        return int(self.config["max_target_positions"])

    def backbone(self) -> Backbone:
        return WhisperModel(self.config)

    def for_speech_seq2seq(self) -> nn.Module:
        return WhisperLM(self.prefix, self.backbone(), self.config["vocab_size"])

    def for_audio_classification(self) -> nn.Module:
        self.config.require("use_weighted_layer_sum", False)
        return WhisperClassifier(WhisperEncoder(self.config), self.label_layer(self.config["classifier_proj_size"]))
