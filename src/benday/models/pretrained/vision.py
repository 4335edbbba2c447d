"""What the vision half of a vision-language model decides. Its text model is an `Architecture` like any other."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from benday.base.errors import ModelError
from benday.base.registries import registered
from benday.data.collation.image_tokens import IMAGE_TILES
from benday.data.processors.tiles import TileProcessor
from benday.formats.pretrained import ImageInput, OtherTowers, Pretrained
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, Array
from benday.models import architectures
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import VisionTower
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.weights import plain_name

#: Defining a subclass of `VisionArchitecture` adds it, in a plugin too.
VISION_ARCHITECTURES: list[type["VisionArchitecture"]] = []


class VisionArchitecture:
    """Builds a vision tower and its image processor, from the config of the whole model."""

    model_types: ClassVar[tuple[str, ...]]
    #: The tower's modules, as transformers names them beside the text model.
    modules: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Mapping[str, Any]]
    vision_defaults: ClassVar[Mapping[str, Any]]
    processor_defaults: ClassVar[Mapping[str, Any]]  # for the settings of its image processor

    def __init_subclass__(cls) -> None:
        VISION_ARCHITECTURES.append(cls)

    def __init__(self, towers: OtherTowers, hidden_size: int) -> None:
        """`hidden_size` is that of the text model."""
        self.config = Config(towers.config, self.defaults, len(towers.tensors))
        self.vision, self.hidden_size = self.config.part("vision_config", self.vision_defaults), hidden_size

    def tower(self) -> VisionTower:
        raise NotImplementedError

    @property
    def tile_side(self) -> int:
        return int(self.vision["image_size"])

    @property
    def feature_width(self) -> int:
        return self.hidden_size

    @property
    def image_id(self) -> int:
        """The token that features take the place of."""
        return int(self.config["image_token_id"])

    @property
    def block_length(self) -> int | None:
        """How many tokens an image has, if those all see each other in the text model."""
        return None

    def tower_inputs(self) -> dict[str, Signature]:
        return {IMAGE_TILES: Signature(FLOAT32, ("batch", "tiles", 3, self.tile_side, self.tile_side))}

    def processor(self, settings: dict[str, Any], spelled: Callable[[int], str]) -> TileProcessor:
        """Return the processor for those settings of transformers'. `spelled` gives the text of a token."""
        raise NotImplementedError

    def for_image_size(self, settings: dict[str, Any], side: int) -> dict[str, Any] | None:
        """Return the settings to change for images of about that size, or None if the model has only one size."""
        return None

    def common_fields(self, settings: dict[str, Any], spelled: Callable[[int], str]) -> dict[str, Any]:
        """Return those fields of a `TileProcessor` that all read from the same settings."""
        normalizes = settings.get("do_normalize", True)
        mean, deviation = (settings["image_mean"], settings["image_std"]) if normalizes else (0, 1)
        return {
            "side": self.tile_side,
            "resample": int(settings["resample"]),
            "scale": float(settings.get("rescale_factor", 1 / 255)) if settings.get("do_rescale", True) else 1.0,
            "mean": tuple(np.broadcast_to(mean, 3).astype(float).tolist()),
            "deviation": tuple(np.broadcast_to(deviation, 3).astype(float).tolist()),
            "image_token": spelled(self.image_id),
        }


def misfit(settings: Mapping[str, Any], key: str) -> ModelError:
    return ModelError(
        f"The model's image processor has {key} = {settings[key]!r:.80}, which does not fit its vision tower. Fix its "
        "preprocessor_config.json."
    )


def vision_architectures() -> dict[str, type[VisionArchitecture]]:
    """Return the vision architectures by the `model_type` of the whole model."""
    return {name: known for known in registered(VISION_ARCHITECTURES, architectures) for name in known.model_types}


def vision_of(source: Pretrained | None) -> VisionArchitecture | None:
    """Return the vision half of a language model, if it has one that Benday builds."""
    if not source or not source.towers or not source.kind == source.towers.kind == "causal-lm":
        return None
    known = vision_architectures().get(source.towers.config["model_type"])
    if not known:
        return None
    hidden_size = Config(source.config, architecture_of(source.config).defaults)["hidden_size"]
    return known(source.towers, hidden_size)


def image_input_of(source: Pretrained | None) -> ImageInput:
    return source.towers.image_input if source and source.towers and source.kind == "causal-lm" else "none"


def is_of_tower(name: str, towers: OtherTowers) -> bool:
    """Return whether a module or a weight belongs to a vision tower that Benday builds."""
    known = vision_architectures().get(towers.config["model_type"])
    return known is not None and plain_name(name).partition(".")[0] in known.modules


def tower_tensors(towers: OtherTowers) -> dict[str, Array]:
    return {name: tensor for name, tensor in towers.tensors.items() if is_of_tower(name, towers)}
