"""From an image's file to a model's input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from math import floor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.base.system import default_threads
from benday.data.processors.image_configs import IMAGENET, Processing
from benday.ir.arrays import is_finite
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, FLOAT64, Array, is_float

#: The usual values of white. Images get the least that holds all their pixels.
WHITES = {"I": (255, 1023, 4095, 16383, 65535), "F": (1, 255, 65535)}
#: Pillow keeps only the upper byte of 16-bit colour. This marks such an image, and below that nothing is left of it.
HALVED, DIMMEST_HALVED = "benday.halved", 16
HAS_FRAMES = "benday.frames"
#: Images that are so many times darker than white, or wider than from black to white, are on another scale.
DIMMEST, WIDEST_SPAN = 15, 8
MOST_DECODERS, SURVEYED_AT_ONCE = 4, 256
_Result = TypeVar("_Result")


def pillow_module(module: str) -> Any:
    """Import a part of Pillow, which only jobs with images should wait for."""
    return import_module(f"PIL.{module}")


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
    #: The default is how older models were tuned.
    ranges: dict[str, list[float]] = field(default_factory=lambda: {"I": [0, 65535]})
    #: Before its centre is cropped: its shorter side, or its height and width. With neither, it is stretched.
    resized: list[int] = field(default_factory=list)
    reverses_channels: bool = False
    rounds_crop: bool = False  # an odd margin is halved to the even number, as in torchvision, and not downwards
    keeps_ratio: bool = False  # it covers a `resized` height and width, and is not stretched to them

    @staticmethod
    def of(inputs: Mapping[str, Signature], given: Processing, side: int | None) -> "ImageSettings":
        """Build the settings from the model's input and its processor config.

        Where their sizes differ, the model's own shape wins, and a crop keeps the same fraction.
        """
        if len(inputs) != 1 or len(shape := (signature := next(iter(inputs.values()))).shape or ()) != 4:
            listed = ", ".join(f"{name} {signature}" for name, signature in inputs.items())
            raise ModelError(f"Images need a model with one input of four axes, and this takes {listed}.")
        is_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        channels, *declared = (shape[3], *shape[1:3]) if is_last else shape[1:]
        channels = channels if isinstance(channels, int) else 3
        if channels not in (1, 3):
            raise ModelError(f"The model takes {channels} channels, and images have 1 or 3. Give it a .npz file.")
        wanted = (side, side) if side else given.final
        height, width = (own if isinstance(own, int) else size for own, size in zip(declared, wanted, strict=True))
        if side and (height, width) != wanted:
            raise InputError(
                f"The model takes images of {height} x {width}, not {side}. Leave out {option('image_size')}."
            )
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
            ranges={},
            resized=[round(size) for size in resized],
            reverses_channels=given.reverses_channels,
            rounds_crop=given.rounds_crop,
            keeps_ratio=given.keeps_ratio,
        )

    def survey(self, images: list[Path]) -> list[str]:
        """Decode each image once, fit the `ranges` that are missing, and return warnings.

        A bad image is thus reported before any work is done.
        """
        found: dict[str, list[float]] = {}
        stacks = []
        for path, (has_frames, kind, least, most) in zip(images, map_in_threads(_survey, images), strict=True):
            if has_frames:
                stacks.append(str(path))
            if kind:
                low, high = found.get(kind, (0, 0))
                found[kind] = [min(low, least), max(high, most)]
        if found.pop("16", (0, 255))[1] < DIMMEST_HALVED:
            raise InputError(
                f"The 16-bit colour images near {str(images[0])!r} are too dim for 8 bits. Stretch their values."
            )
        notes = [note for kind, (low, high) in found.items() for note in self._fit(kind, low, high, images[0])]
        if stacks:
            notes.append(f"Only the first frame or page is read of {len(stacks):,} images, such as {stacks[0]!r}.")
        return notes

    def _fit(self, kind: str, low: float, high: float, near: Path) -> list[str]:
        if kind not in self.ranges:
            white = next((level for level in WHITES[kind] if high <= level), high)
            white = high if kind == "F" and low < high < white / DIMMEST else white
            self.ranges[kind] = [low, white]
            reading = f"In images of more than 8 bits, {low:g} is read as black and {white:g} as white."
            return [reading] if self.ranges[kind] != [0, 65535] else []
        black, white = self.ranges[kind]
        span = (max(high, white) - min(low, black)) / (white - black)
        misfit = (
            f"The images near {str(near)!r} have values from {low:g} to {high:g}, and the model is tuned with "
            f"{black:g} as black and {white:g} as white."
        )
        if span > WIDEST_SPAN:
            raise InputError(f"{misfit} Save them on the scale of its training images.")
        return [misfit] if span > 1 or 0 < high < white / DIMMEST else []

    def pixels(self, path: Path, vary: Callable[[Any], Any] = lambda image: image) -> Array:
        image, size = vary(open_image(path)), (self.width, self.height)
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
        """Resize the image and crop its centre. A crop that is larger than the image gets a black border."""
        by_shorter = [self.resized[0] * side // min(image.size) for side in image.size]
        width, height = by_shorter if len(self.resized) == 1 else reversed(self.resized)
        if self.keeps_ratio and len(self.resized) == 2:
            ratio = min(image.width / width, image.height / height)
            width, height = (round(side / ratio) for side in image.size)
        margins = (width - self.width) / 2, (height - self.height) / 2
        left, top = (
            (round(margin) if margin > 0 else int(margin)) if self.rounds_crop else floor(margin) for margin in margins
        )
        return image.resize((width, height), self.resample).crop((left, top, left + self.width, top + self.height))


def open_image(path: Path) -> Any:
    """Open the image upright, and on white where it is transparent. Beyond 8 bits, its mode is I or F."""
    pillow = pillow_module("Image")
    try:
        with pillow.open(path) as stored:
            is_halved = stored.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in stored.tile)
            image = pillow_module("ImageOps").exif_transpose(stored)
            has_frames = stored.format != "MPO" and getattr(stored, "is_animated", False)  # a camera's are previews
        if image.mode.startswith("I"):
            image = pillow.fromarray(np.asarray(image).astype(np.int32))
        elif image.has_transparency_data:
            clear = image.convert("RGBA")
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), clear)
            if image.getcolors(1) and not clear.getcolors(1):
                raise ValueError("it is white or transparent throughout, and so needs a background of its own")
        image.info |= {HALVED: is_halved and stored.format in ("PNG", "TIFF"), HAS_FRAMES: has_frames}
        return image
    except Exception as error:  # each format's decoder has its own errors
        raise InputError(f"The image {str(path)!r} cannot be read: {error}. Replace or remove it.") from error


def open_as_rgb(path: Path) -> Any:
    """Open the image with 8 bits of each colour. One with more has the least usual white that holds its pixels."""
    image = open_image(path)
    if image.mode in WHITES:
        values = _finite_values(image, path)
        black, most = min(float(values.min()), 0), float(values.max())
        white = next((level for level in WHITES[image.mode] if most <= level), most)
        image = pillow_module("Image").fromarray(np.round((values - black) * (255 / (white - black))).astype(np.uint8))
    return image.convert("RGB")


def _finite_values(image: Any, path: Path) -> Array:
    if not is_finite(values := np.asarray(image)):
        raise InputError(f"The image {str(path)!r} has pixels that are not finite. Fill them in.")
    return values


@contextmanager
def decoders() -> Iterator[ThreadPoolExecutor]:
    """Provide a thread pool for decoding, which Pillow does without holding the GIL.

    An error is raised when its image's result is taken.
    """
    pool = ThreadPoolExecutor(min(default_threads(), MOST_DECODERS))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _survey(path: Path) -> tuple[bool, str | None, float, float]:
    """Return whether the image has further frames and, beyond 8 bits, its kind and its least and greatest value."""
    image = open_image(path)
    if image.info.get(HALVED):
        kind = "16"
    elif image.mode in ("I", "F"):
        kind = image.mode
    else:
        return image.info[HAS_FRAMES], None, 0, 0
    values = _finite_values(image.convert("RGB") if kind == "16" else image, path)
    return image.info[HAS_FRAMES], kind, float(values.min()), float(values.max())


def map_in_threads(function: Callable[[Path], _Result], images: Sequence[Path]) -> Iterator[_Result]:
    """Yield the function's result for each image, in order. Only a few images are decoded at a time."""
    with decoders() as pool:
        for start in range(0, len(images), SURVEYED_AT_ONCE):
            yield from pool.map(function, images[start : start + SURVEYED_AT_ONCE])
