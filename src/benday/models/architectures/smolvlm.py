"""The vision half of SmolVLM and Idefics3: SigLIP's encoder, with neighbouring patches joined into one token."""

from collections.abc import Callable
from typing import Any, ClassVar

from benday import nn
from benday.data.processors.image_configs import HALF, LANCZOS
from benday.data.processors.tiles import TileProcessor, TilesAndOverview
from benday.models.architectures.siglip import Siglip, SiglipVisionModel
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import VisionTower
from benday.models.pretrained.vision import VisionArchitecture, misfit
from benday.nn import Tensor


class SmolVLMTower(VisionTower):
    def __init__(self, vision: Config, factor: int, hidden_size: int) -> None:
        self.vision_model, self.factor = SiglipVisionModel(vision), factor
        self.tokens_per_side = vision["image_size"] // vision["patch_size"] // factor
        projection = nn.Sequential({"proj": nn.Linear(vision["hidden_size"] * factor**2, hidden_size, bias=False)})
        self.connector = nn.Sequential({"modality_projection": projection})

    def forward(self, image_tiles: Tensor) -> Tensor:
        side, factor = self.tokens_per_side, self.factor
        patches = self.vision_model(image_tiles.flatten(0, 1))
        joined = patches.unflatten(1, (side, factor, side, factor)).transpose(2, 3).flatten(3)  # the pixel shuffle
        return self.connector(joined.flatten(1, 2)).unflatten(0, image_tiles.shape[:2]).flatten(1, 2)


class SmolVLM(VisionArchitecture):
    """Builds SmolVLM's vision tower and image processor."""

    model_types = ("idefics3", "smolvlm")
    modules = ("vision_model", "connector")
    defaults: ClassVar = {"image_token_id": 128_257, "scale_factor": 2}
    vision_defaults: ClassVar = {
        **Siglip.vision_defaults,
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "patch_size": 32,
    }
    processor_defaults: ClassVar = {
        **HALF,
        "resample": LANCZOS,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
    }

    def tower(self) -> VisionTower:
        return SmolVLMTower(self.vision, self.config["scale_factor"], self.hidden_size)

    def processor(self, settings: dict[str, Any], spelled: Callable[[int], str]) -> TileProcessor:
        if settings["max_image_size"]["longest_edge"] != self.tile_side:
            raise misfit(settings, "max_image_size")
        return TilesAndOverview(
            **self.common_fields(settings, spelled),
            tokens_per_tile=(self.tile_side // self.vision["patch_size"] // self.config["scale_factor"]) ** 2,
            marker=spelled(self.image_id),
            longest_edge=int(settings["size"]["longest_edge"]) if settings.get("do_resize", True) else None,
            splits=bool(settings.get("do_image_splitting", True)),
        )

    def for_image_size(self, settings: dict[str, Any], side: int) -> dict[str, Any]:
        """An image is never smaller than one tile, so making it so would only blur it."""
        return {"size": {"longest_edge": max(side, self.tile_side)}, "do_resize": True}
