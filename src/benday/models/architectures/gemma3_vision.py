"""The vision half of Gemma 3: SigLIP's encoder, whose patches are pooled to a fixed number of tokens."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

from benday import nn
from benday.data.processors.image_configs import BILINEAR, HALF
from benday.data.processors.tiles import OneTile, TileProcessor
from benday.models.architectures.siglip import Siglip, SiglipVisionModel
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import VisionTower, ZeroCenteredRMSNorm
from benday.models.pretrained.vision import VisionArchitecture, misfit
from benday.nn import Tensor


class Gemma3Projector(nn.Module):
    def __init__(self, vision: Config, tokens: int, hidden_size: int) -> None:
        self.tokens_per_side = math.isqrt(tokens)
        self.pooled_per_side = vision["image_size"] // vision["patch_size"] // self.tokens_per_side
        self.mm_soft_emb_norm = ZeroCenteredRMSNorm(vision["hidden_size"], vision["layer_norm_eps"])
        self.mm_input_projection_weight = nn.Parameter.empty(vision["hidden_size"], hidden_size)

    def forward(self, patches: Tensor) -> Tensor:
        side, pooled = self.tokens_per_side, self.pooled_per_side
        means = patches.unflatten(1, (side, pooled, side, pooled)).mean((2, 4)).flatten(1, 2)
        return self.mm_soft_emb_norm(means) @ self.mm_input_projection_weight


class Gemma3Tower(VisionTower):
    def __init__(self, vision: Config, tokens: int, hidden_size: int) -> None:
        self.vision_tower = SiglipVisionModel(vision)
        self.multi_modal_projector = Gemma3Projector(vision, tokens, hidden_size)

    def forward(self, image_tiles: Tensor) -> Tensor:
        features = self.multi_modal_projector(self.vision_tower(image_tiles.flatten(0, 1)))
        return features.unflatten(0, image_tiles.shape[:2]).flatten(1, 2)


class Gemma3Vision(VisionArchitecture):
    """Builds Gemma 3's vision tower and image processor."""

    model_types = ("gemma3",)
    modules = ("vision_tower", "multi_modal_projector")
    defaults: ClassVar = {
        "mm_tokens_per_image": 256,
        "boi_token_index": 255_999,
        "eoi_token_index": 256_000,
        "image_token_index": 262_144,
    }
    vision_defaults: ClassVar = Siglip.vision_defaults
    processor_defaults: ClassVar = {**HALF, "resample": BILINEAR, "size": {"height": 224, "width": 224}}

    def _token(self, role: str) -> int:
        return int(self.config.get(f"{role}_token_id", self.config[f"{role}_token_index"]))

    @property
    def image_id(self) -> int:
        return self._token("image")

    @property
    def block_length(self) -> int:
        return int(self.config["mm_tokens_per_image"])

    def tower(self) -> VisionTower:
        return Gemma3Tower(self.vision, self.block_length, self.hidden_size)

    def processor(self, settings: dict[str, Any], spelled: Callable[[int], str]) -> TileProcessor:
        """As in transformers, pan and scan is off whatever the file says."""
        if (settings["size"]["height"], settings["size"]["width"]) != (self.tile_side, self.tile_side):
            raise misfit(settings, "size")
        return OneTile(
            **self.common_fields(settings, spelled),
            tokens_per_tile=self.block_length,
            marker=spelled(self._token("boi")),
            end_token=spelled(self._token("eoi")),
        )
