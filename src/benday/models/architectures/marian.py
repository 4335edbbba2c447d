"""Marian, which the OPUS-MT translation models are: BART's layers on fixed sinusoidal positions."""

from typing import ClassVar

import numpy as np

from benday import nn
from benday.ir.types import FLOAT32, Array
from benday.models.architectures.bart import Bart, BartModel, BartStack
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import Backbone
from benday.nn import Tensor
from benday.nn import functional as F

MOST_POSITIONS = 1 << 16


class SinusoidalPositions(nn.Module):
    """The first half of a position's embedding holds the sines, and the second the cosines."""

    def __init__(self, positions: int, width: int) -> None:
        angles = np.arange(positions)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
        table = np.concatenate([np.sin(angles), np.cos(angles)], axis=1)[:, :width]
        self.weight: Array | Tensor = table.astype(FLOAT32)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, F.tensor(self.weight))


class MarianStack(BartStack):
    def add_positions(self, config: Config) -> None:
        if config["max_position_embeddings"] > MOST_POSITIONS:
            raise config.refusal("max_position_embeddings")
        self.embed_positions = SinusoidalPositions(config["max_position_embeddings"], config["d_model"])

    def with_positions(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        return embeddings + self.embed_positions(positions)


class Marian(Bart):
    """Builds Marian from a config."""

    model_types: ClassVar = {"marian": "Marian"}
    other_classes: ClassVar = {"*MTModel": "seq2seq-lm"}
    missing_heads = ("sequence-classification",)
    defaults: ClassVar = {
        **Bart.defaults,
        "vocab_size": 58101,
        "pad_token_id": 58100,
        "decoder_start_token_id": 58100,
        "eos_token_id": 0,
    }

    def backbone(self) -> Backbone:
        for key in ("normalize_before", "add_final_layer_norm", "normalize_embedding", "is_decoder"):
            self.config.require(key, False)
        for key in ("static_position_embeddings", "share_encoder_decoder_embeddings"):
            self.config.require(key, True)
        self.config.require("decoder_vocab_size", self.config["vocab_size"])
        model = BartModel(self.config, MarianStack)
        for name, layer in model.named_modules():
            if isinstance(layer, SinusoidalPositions) and self.has_weight(f"{name}.weight"):  # as only some files do
                layer.register_buffer("weight", layer.weight)
        return model
