"""Images as a model's input. Each is decoded when its batch is needed, so memory does not grow with the folder."""

from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.extras import import_extra
from benday.data.dataset import Dataset
from benday.data.processors import IMAGENET, Processing
from benday.ir.arrays import is_finite
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, FLOAT64, Array, is_float

PATHS = "\0paths"
#: The usual values of white. Images get the least that holds all their pixels.
WHITES = {"I": (255, 1023, 4095, 16383, 65535), "F": (1, 255, 65535)}
#: Pillow keeps only the upper byte of 16-bit colour. This marks such an image, and below that nothing is left of it.
HALVED, DIMMEST_HALVED = "benday.halved", 16


def pillow_module(module: str) -> Any:
    return import_extra(f"PIL.{module}", "image", "Reading images")


@dataclass
class ImageSettings:
    """How an image becomes an input. A pixel from 0 to 255 becomes `(pixel * scale - mean) / deviation`."""

    input: str
    height: int
    width: int
    channels: int
    channels_last: bool
    crop: float | None  # in older models: the share of the shorter side that a centre crop keeps
    resample: int  # as Pillow numbers them
    scale: float
    mean: list[float]
    deviation: list[float]
    #: For greyscale images of whole numbers ("I") or floats ("F") beyond 8 bits: the values that stand for 0 and 255.
    ranges: dict[str, list[float]] = field(default_factory=dict)
    #: Before its centre is cropped: its shorter side, or its height and width. With neither, it is stretched.
    resized: list[int] = field(default_factory=list)
    reverses_channels: bool = False

    @staticmethod
    def of(inputs: Mapping[str, Signature], given: Processing, side: int | None) -> "ImageSettings":
        """The model's own shape wins, and a crop then keeps the same share."""
        if len(inputs) != 1 or len(shape := (signature := next(iter(inputs.values()))).shape or ()) != 4:
            listed = ", ".join(f"{name} {each}" for name, each in inputs.items())
            raise ModelError(f"Images need a model with one input of four axes, and this takes {listed}.")
        is_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        channels, *declared = (shape[3], *shape[1:3]) if is_last else shape[1:]
        channels = channels if isinstance(channels, int) else 3
        if channels not in (1, 3):
            raise ModelError(f"The model takes {channels} channels, and images have 1 or 3. Give it a .npz file.")
        wanted = (side, side) if side else given.final
        height, width = (own if isinstance(own, int) else each for own, each in zip(declared, wanted, strict=True))
        if side and (height, width) != wanted:
            raise InputError(f"The model takes images of {height} x {width}, not {side}. Leave out --image-size.")
        takes_floats = signature.dtype is None or is_float(signature.dtype)
        usual: Any = IMAGENET.values() if channels == 3 else (0, 1)
        mean, deviation = (
            np.resize((own if own is not None else default) if takes_floats else plain, channels).astype(float).tolist()
            for own, default, plain in zip((given.mean, given.deviation), usual, (0, 1), strict=True)
        )
        growths = height / given.final[0], width / given.final[1]
        resized = (
            [given.resized * max(growths)] if isinstance(given.resized, int) else np.multiply(given.resized, growths)
        )
        return ImageSettings(
            next(iter(inputs)),
            height,
            width,
            channels,
            is_last,
            None,
            given.resample,
            given.scale if takes_floats else 1,
            mean,
            deviation,
            resized=[round(each) for each in resized],
            reverses_channels=given.reverses_channels,
        )

    def survey(self, images: list[Path], trains: bool) -> list[str]:
        """Decodes each once, so that a bad one is named before any work, and settles the `ranges` that it lacks."""
        found: dict[str, list[float]] = {}
        for path in images:
            image = open_image(path)
            if kind := "16" if image.info.get(HALVED) else image.mode if image.mode in ("I", "F") else None:
                values = np.asarray(image.convert("RGB") if kind == "16" else image)
                if not is_finite(values):
                    raise InputError(f"The image {str(path)!r} has pixels that are not finite. Fill them in.")
                low, high = found.get(kind, (0, 0))
                found[kind] = [min(low, float(values.min())), max(high, float(values.max()))]
        if found.pop("16", (0, 255))[1] < DIMMEST_HALVED:
            raise InputError(
                f"The 16-bit colour images near {str(images[0])!r} are too dim for 8 bits. Stretch their values."
            )
        notes = []
        for kind, (low, high) in found.items():
            white = next((each for each in WHITES[kind] if high <= each), high)
            is_usual = not low and (white == 65535 or (kind == "I" and not trains and white < 65535))
            if kind not in self.ranges and (kind == "F" or not is_usual):
                self.ranges[kind] = [low, white]
                notes.append(f"In images of more than 8 bits, {low:g} is read as black and {white:g} as white.")
        return notes

    def pixels(self, path: Path) -> Array:
        image, size = open_image(path), (self.width, self.height)
        if image.mode in ("I", "F"):
            black, white = self.ranges.get(image.mode, (0, 65535))
            levels = (np.asarray(image, FLOAT64) - black) * (255 / (white - black))
            image = pillow_module("Image").fromarray(levels.astype(FLOAT32))
        else:
            image = image.convert("RGB" if self.channels == 3 else "L")
        if self.crop:
            image = pillow_module("ImageOps").fit(image, size, self.resample, bleed=(1 - self.crop) / 2)
        elif self.resized:
            image = self._cropped(image)
        values = np.asarray(image.resize(size, self.resample), FLOAT32).reshape(self.height, self.width, -1)
        values = values[..., ::-1] if self.reverses_channels else values
        values = values.clip(0, 255).round() if self.scale == 1 else values  # the model may take bytes
        scaled: Array = (values * self.scale - np.array(self.mean, FLOAT32)) / np.array(self.deviation, FLOAT32)
        return scaled if self.channels_last else scaled.transpose(2, 0, 1)

    def _cropped(self, image: Any) -> Any:
        """A crop that is larger than the image has a black border."""
        by_shorter = [self.resized[0] * each // min(image.size) for each in image.size]
        width, height = by_shorter if len(self.resized) == 1 else reversed(self.resized)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        return image.resize((width, height), self.resample).crop((left, top, left + self.width, top + self.height))


def open_image(path: Path) -> Any:
    """Upright, and on white where it is transparent. Beyond 8 bits, its mode is I or F."""
    pillow = pillow_module("Image")
    try:
        with pillow.open(path) as stored:
            is_halved = stored.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in stored.tile)
            image = pillow_module("ImageOps").exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            return image if image.mode == "F" else pillow.fromarray(np.asarray(image).astype(np.int32))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image.info[HALVED] = is_halved and stored.format in ("PNG", "TIFF")

        return image
    except Exception as error:  # each format's decoder has its own errors
        raise InputError(f"The image {str(path)!r} cannot be read: {error}. Replace or remove it.") from error


@dataclass
class ImageDataset(Dataset):
    settings: ImageSettings

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Its labels were numbered for the model's head."""
        return []

    def full_digest(self) -> str:
        try:
            return f"{super().full_digest()} {astuple(self.settings)}"
        except OSError as error:
            raise InputError(f"{error.filename!r} cannot be read: {error.strerror}. Mend or remove it.") from error

    def batch(self, rows: Array) -> dict[str, Array]:
        batch = super().batch(rows)
        return {self.settings.input: np.stack([self.settings.pixels(each) for each in batch.pop(PATHS)])} | batch
