"""CLIP: an encoder of texts and one of images, whose vectors can be compared. SigLIP and others share its layers."""

from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import FLOAT32
from benday.models.pretrained.architecture import TOKENS, Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import Backbone, activation, dropout_probability
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout, split_heads

#: Older configs have this in the place of the end token's id. That token is then the one with the largest id.
UNSET_END_ID = 2


class ClipAttention(nn.Module):
    def __init__(self, config: Config, is_causal: bool) -> None:
        config.head_size("hidden_size", "num_attention_heads")
        width, self.heads, self.is_causal = config["hidden_size"], config["num_attention_heads"], is_causal
        self.dropout = dropout_probability(config["attention_dropout"])
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.q_proj, self.k_proj, self.v_proj))
        dropout_p = self.dropout if self.training else 0
        return self.out_proj(layout.attend(queries, keys, values, causal=self.is_causal, dropout_p=dropout_p))


class ClipMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        self.fc1 = nn.Linear(config["hidden_size"], config["intermediate_size"])
        self.fc2 = nn.Linear(config["intermediate_size"], config["hidden_size"])
        self.activation = activation(config["hidden_act"])

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


def layer_norm(config: Config) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])


class ClipLayer(nn.Module):
    def __init__(self, config: Config, is_causal: bool) -> None:
        self.layer_norm1, self.self_attn = layer_norm(config), ClipAttention(config, is_causal)
        self.layer_norm2, self.mlp = layer_norm(config), ClipMLP(config)

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        x = x + self.self_attn(self.layer_norm1(x), layout)
        return x + self.mlp(self.layer_norm2(x))


class ClipEncoder(nn.Module):
    def __init__(self, config: Config, is_causal: bool = False) -> None:
        self.layers = nn.ModuleList(ClipLayer(config, is_causal) for _ in config.layers(config["num_hidden_layers"]))

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        layout = SequenceLayout(x.shape[1], attention_mask)
        for layer in self.layers:
            x = layer(x, layout)
        return x


class TextEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        self.token_embedding = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.position_embedding = nn.Embedding(config["max_position_embeddings"], config["hidden_size"])

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.token_embedding(input_ids) + self.position_embedding(F.arange(input_ids.shape[1]))


class PatchEmbeddings(nn.Module):
    """CLIP's begin with a class token, and have no bias."""

    def __init__(self, config: Config, has_class_token: bool) -> None:
        width, patch = config["hidden_size"], config["patch_size"]
        self.class_embedding = nn.Parameter.empty(width) if has_class_token else None
        self.patch_embedding = nn.Conv2d(config["num_channels"], width, patch, patch, bias=not has_class_token)
        self.position_embedding = nn.Embedding((config["image_size"] // patch) ** 2 + has_class_token, width)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.patch_embedding(pixel_values).permute(0, 2, 3, 1).flatten(1, 2)
        if self.class_embedding is not None:
            x = F.cat([self.class_embedding.expand(x.shape[0], 1, -1), x], 1)
        return x + self.position_embedding.weight


class ClipTextModel(nn.Module):
    def __init__(self, config: Config) -> None:
        self.embeddings, self.encoder = TextEmbeddings(config), ClipEncoder(config, is_causal=True)
        self.final_layer_norm, self.end_id = layer_norm(config), config["eos_token_id"]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return the hidden state at each row's first end token."""
        hidden = self.encoder(self.embeddings(input_ids), attention_mask)
        ends = (input_ids if self.end_id == UNSET_END_ID else (input_ids == self.end_id).long()).argmax(1)
        return self.final_layer_norm(hidden[F.arange(hidden.shape[0]), ends])


class ClipVisionModel(nn.Module):
    def __init__(self, config: Config) -> None:
        self.embeddings = PatchEmbeddings(config, has_class_token=True)
        self.pre_layrnorm = layer_norm(config)  # so the checkpoints spell it
        self.encoder, self.post_layernorm = ClipEncoder(config), layer_norm(config)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.post_layernorm(self.encoder(self.pre_layrnorm(self.embeddings(pixel_values)))[:, 0])


def compared(texts: Tensor, images: Tensor, scale: Tensor, bias: Tensor | None = None) -> dict[str, Tensor]:
    """Return the outputs of a model with two encoders: the vectors at unit length, and a logit for each pair."""
    texts, images = F.normalize(texts), F.normalize(images)
    logits = texts @ images.T * scale.exp()
    logits = logits if bias is None else logits + bias
    return {"logits_per_image": logits.T, "logits_per_text": logits, "text_embeds": texts, "image_embeds": images}


class ClipModel(Backbone):
    def __init__(self, text: Config, vision: Config, width: int) -> None:
        self.text_model, self.vision_model = ClipTextModel(text), ClipVisionModel(vision)
        self.text_projection = nn.Linear(text["hidden_size"], width, bias=False)
        self.visual_projection = nn.Linear(vision["hidden_size"], width, bias=False)
        self.logit_scale = nn.Parameter.empty()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, pixel_values: Tensor) -> dict[str, Tensor]:
        texts = self.text_projection(self.text_model(input_ids, attention_mask))
        return compared(texts, self.visual_projection(self.vision_model(pixel_values)), self.logit_scale)


LAYER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
    "attention_dropout": 0.0,
}


class Clip(Architecture):
    """Builds CLIP from a config."""

    model_types: ClassVar = {"clip": "CLIP"}
    defaults: ClassVar = {"projection_dim": 512}
    text_defaults: ClassVar = {
        **LAYER_DEFAULTS,
        "vocab_size": 49408,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "max_position_embeddings": 77,
        "eos_token_id": 49407,
    }
    vision_defaults: ClassVar = {**LAYER_DEFAULTS, "num_channels": 3, "image_size": 224, "patch_size": 32}

    @property
    def text(self) -> Config:
        return self.config.part("text_config", self.text_defaults)

    @property
    def vision(self) -> Config:
        return self.config.part("vision_config", self.vision_defaults)

    def dual_encoder(self) -> nn.Module:
        return ClipModel(self.text, self.vision, self.config["projection_dim"])

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        side = self.vision["image_size"]
        pixels = Signature(FLOAT32, ("images", self.vision["num_channels"], side, side))
        return {"input_ids": TOKENS, "attention_mask": TOKENS, "pixel_values": pixels}

    def max_positions(self) -> int | None:
        return int(self.text["max_position_embeddings"])
