"""Qwen3-VL: Qwen3 with positions along three axes, and a vision tower for images of any size, which Qwen3.5 shares."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from benday import nn
from benday.data.collation.image_tokens import TILE_PLACES
from benday.data.processors.image_configs import BICUBIC, OPENAI
from benday.data.processors.tiles import NativeResolution, TileProcessor
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import INT64
from benday.models.architectures.qwen import Qwen3
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import VisionTower, activation
from benday.models.pretrained.rotary import FULL, SECTIONS, rotary_settings
from benday.models.pretrained.vision import VisionArchitecture, misfit
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import attention, split_heads
from benday.nn.sequences.rope import Rotation

NORM_EPSILON = 1e-6


class Qwen3VLText(Qwen3):
    """Builds Qwen3-VL's text model from a config."""

    model_types: ClassVar = {"qwen3_vl_text": "Qwen3VLText"}
    multimodal_types: ClassVar = {"qwen3_vl": "qwen3_vl_text"}
    missing_heads: ClassVar[tuple[HeadKind, ...]] = ("sequence-classification", "token-classification")
    defaults: ClassVar = {**Qwen3.defaults, "max_position_embeddings": 128_000, "rope_theta": 500_000.0}

    def layer_type(self, layer: int) -> str:
        return FULL

    def rotary_settings(self, layer_type: str) -> Mapping[str, Any]:
        own_keys = SECTIONS, "mrope_interleaved"
        settings = rotary_settings(self.config, layer_type, self.config["rope_theta"], own_keys=own_keys)
        return {SECTIONS: [24, 20, 20]} | settings


class PatchProjection(nn.Module):
    """A convolution over a few frames of video. An image stands for them all, so their weights are summed."""

    def __init__(self, vision: Config) -> None:
        width, patch = vision["hidden_size"], vision["patch_size"]
        self.weight = nn.Parameter.empty(width, vision["in_channels"], vision["temporal_patch_size"], patch, patch)
        self.bias = nn.Parameter.empty(width)

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.weight.sum(2).flatten(1), self.bias)


class VisionAttention(nn.Module):
    def __init__(self, vision: Config) -> None:
        width, self.heads = vision["hidden_size"], vision["num_heads"]
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, rope: Rotation, images: Tensor) -> Tensor:
        """Each patch sees those that have its number in `images`."""
        queries, keys, values = (split_heads(part, self.heads) for part in self.qkv(x).chunk(3, -1))
        segments = {"query_segments": images[:, None, :, None], "key_segments": images[:, None, None]}
        return self.proj(attention(rope(queries), rope(keys), values, None, 0, (None, None), 0, **segments))


class VisionMLP(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, function: str) -> None:
        self.linear_fc1, self.linear_fc2 = nn.Linear(inputs, inner), nn.Linear(inner, outputs)
        self.activation = activation(function)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(self.activation(self.linear_fc1(x)))


class VisionBlock(nn.Module):
    def __init__(self, vision: Config) -> None:
        width = vision["hidden_size"]
        self.norm1, self.attn = nn.LayerNorm(width, NORM_EPSILON), VisionAttention(vision)
        self.norm2 = nn.LayerNorm(width, NORM_EPSILON)
        self.mlp = VisionMLP(width, vision["intermediate_size"], width, vision["hidden_act"])

    def forward(self, x: Tensor, rope: Rotation, images: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x), rope, images)
        return x + self.mlp(self.norm2(x))


class PatchMerger(VisionMLP):
    """Joins the patches of each tile into one token. It normalizes each patch, or else the joined features."""

    def __init__(self, vision: Config, normalizes_patches: bool) -> None:
        self.patches = vision["spatial_merge_size"] ** 2
        width = vision["hidden_size"] * self.patches
        super().__init__(width, width, vision["out_hidden_size"], "gelu")
        self.normalizes_patches = normalizes_patches
        self.norm = nn.LayerNorm(vision["hidden_size"] if normalizes_patches else width, NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        if self.normalizes_patches:
            return super().forward(self.norm(x).unflatten(1, (-1, self.patches)).flatten(2))
        return super().forward(self.norm(x.unflatten(1, (-1, self.patches)).flatten(2)))


def _neighbours(index: Tensor, count: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """Stretch `count` places over a table of `side`, and return the two entries around each with their weights."""
    place = index.float() * (side - 1) / (count - 1).maximum(1).float()
    lower = place.floor().minimum(side - 1)
    return [(lower.long(), 1 - (place - lower)), ((lower.long() + 1).minimum(side - 1), place - lower)]


class QwenVisionModel(nn.Module):
    def __init__(self, vision: Config, deepstack_layers: list[int]) -> None:
        self.patch, self.merged, self.deepstack_layers = (
            vision["patch_size"],
            vision["spatial_merge_size"],
            deepstack_layers,
        )
        half_head = vision.head_size("hidden_size", "num_heads") // 2
        theta = vision.get("rope_parameters", {}).get("rope_theta", 10_000)
        self.frequencies = float(theta) ** -(np.arange(0, half_head, 2) / half_head)
        self.table_side = math.isqrt(vision["num_position_embeddings"])
        self.patch_embed = nn.Sequential({"proj": PatchProjection(vision)})
        self.pos_embed = nn.Embedding(vision["num_position_embeddings"], vision["hidden_size"])
        self.blocks = nn.ModuleList(VisionBlock(vision) for _ in vision.layers(vision["depth"]))
        self.merger = PatchMerger(vision, normalizes_patches=True)
        self.deepstack_merger_list = nn.ModuleList(
            PatchMerger(vision, normalizes_patches=False) for _ in deepstack_layers
        )

    def _patch_places(self, tile_places: Tensor) -> tuple[Tensor, ...]:
        """Return for each patch what `TILE_PLACES` has for each tile, as five tensors of [batch, patches]."""
        within = np.zeros((self.merged**2, 5), INT64)
        within[:, 0], within[:, 1] = np.divmod(np.arange(self.merged**2), self.merged)
        scales = np.array([self.merged] * 4 + [1], INT64)
        return tuple((tile_places.unsqueeze(2) * scales + within).flatten(1, 2).unbind(2))

    def forward(self, image_tiles: Tensor, tile_places: Tensor) -> Tensor:
        merged, side = self.merged, self.table_side
        # From [batch, tiles, channels, height, width] to the pixels of each patch, tile by tile.
        split = image_tiles.unflatten(4, (merged, self.patch)).unflatten(3, (merged, self.patch))
        x = self.patch_embed(split.permute(0, 1, 3, 5, 2, 4, 6).flatten(4).flatten(1, 3))

        rows, columns, height, width, images = self._patch_places(tile_places)
        for row, row_weight in _neighbours(rows, height, side):
            for column, column_weight in _neighbours(columns, width, side):
                x = x + self.pos_embed(row * side + column) * (row_weight * column_weight).unsqueeze(2)
        positions = F.stack([rows, columns], 2).repeat_interleave(len(self.frequencies), 2)
        rope = Rotation(positions, np.tile(self.frequencies, 2))

        deepstack = []
        for number, block in enumerate(self.blocks):
            x = block(x, rope, images.int())
            if number in self.deepstack_layers:
                deepstack.append(self.deepstack_merger_list[self.deepstack_layers.index(number)](x))
        return F.cat([self.merger(x), *deepstack], 2)


class QwenTower(VisionTower):
    def __init__(self, vision: Config, deepstack_layers: list[int]) -> None:
        self.visual = QwenVisionModel(vision, deepstack_layers)

    def forward(self, image_tiles: Tensor, tile_places: Tensor) -> Tensor:
        return self.visual(image_tiles, tile_places)


class Qwen3VLVision(VisionArchitecture):
    """Builds Qwen3-VL's vision tower and image processor."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    modules = ("visual",)
    defaults: ClassVar = {"image_token_id": 151_655}
    vision_defaults: ClassVar = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "in_channels": 3,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "out_hidden_size": 3584,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    processor_defaults: ClassVar = {
        **OPENAI,
        "resample": BICUBIC,
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},  # these count pixels
        "patch_size": 14,
        "merge_size": 2,
    }

    @property
    def deepstack_layers(self) -> list[int]:
        """The blocks whose results also go into the text model's first layers."""
        return list(self.vision["deepstack_visual_indexes"])

    @property
    def tile_side(self) -> int:
        return int(self.vision["patch_size"] * self.vision["spatial_merge_size"])

    @property
    def feature_width(self) -> int:
        return self.hidden_size * (1 + sum(layer < self.vision["depth"] for layer in self.deepstack_layers))

    def tower(self) -> VisionTower:
        return QwenTower(self.vision, self.deepstack_layers)

    def tower_inputs(self) -> dict[str, Signature]:
        return super().tower_inputs() | {TILE_PLACES: Signature(INT64, ("batch", "tiles", 5))}

    @staticmethod
    def _pixel_range(settings: dict[str, Any]) -> tuple[int, int]:
        fewest = settings.get("min_pixels") or settings["size"]["shortest_edge"]
        return int(fewest), int(settings.get("max_pixels") or settings["size"]["longest_edge"])

    def processor(self, settings: dict[str, Any], spelled: Callable[[int], str]) -> TileProcessor:
        for key, own in (("patch_size", "patch_size"), ("merge_size", "spatial_merge_size")):
            if settings[key] != self.vision[own]:
                raise misfit(settings, key)
        if not settings.get("do_resize", True):
            raise misfit(settings, "do_resize")
        fewest, most = self._pixel_range(settings)
        common = self.common_fields(settings, spelled)
        return NativeResolution(
            **common, tokens_per_tile=1, marker=spelled(self.image_id), fewest_pixels=fewest, most_pixels=most
        )

    def for_image_size(self, settings: dict[str, Any], side: int) -> dict[str, Any]:
        """An image gets at most as many pixels as a square of that side."""
        fewest, most = min(self._pixel_range(settings)[0], side**2), side**2
        older = {key: value for key, value in (("min_pixels", fewest), ("max_pixels", most)) if key in settings}
        return {"size": {"shortest_edge": fewest, "longest_edge": most}, **older}


class Qwen3_5Vision(Qwen3VLVision):
    """Builds Qwen3.5's vision tower, which has no DeepStack."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    defaults: ClassVar = {"image_token_id": 248_056}

    @property
    def deepstack_layers(self) -> list[int]:
        return []
