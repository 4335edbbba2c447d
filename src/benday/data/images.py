"""Folders of images. Each image is decoded when its batch is needed, so memory does not grow with the folder."""

import os
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.extras import import_extra
from benday.data.dataset import Dataset
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, Array, is_float

PATHS = "\0paths"
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
PHOTO_SUFFIXES = {".heic", ".heif", ".avif", ".raw", ".cr2", ".nef", ".dng"}  # to be named, not passed over
DEFAULT_SIDE = 224
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RESAMPLINGS = {"nearest": 0, "bilinear": 2, "bicubic": 3}


def _pillow(module: str) -> Any:
    return import_extra(f"PIL.{module}", "image", "Reading images")


@dataclass
class ImageSettings:
    """How an image becomes an input. A pixel from 0 to 255 becomes `(pixel * scale - mean) / deviation`."""

    input: str
    height: int
    width: int
    channels: int
    channels_last: bool
    crop: float | None  # the share of the shorter side that a centre crop keeps; None stretches the whole image
    resample: int  # as Pillow numbers them
    scale: float
    mean: list[float]
    deviation: list[float]

    @staticmethod
    def of(inputs: Mapping[str, Signature], given: Mapping[str, Any], side: int | None) -> "ImageSettings":
        """`given` is a preprocessor_config.json, or the like from timm's config.json. The model's own shape wins."""
        if len(inputs) != 1 or len(shape := (signature := next(iter(inputs.values()))).shape or ()) != 4:
            listed = ", ".join(f"{name} {each}" for name, each in inputs.items())
            raise ModelError(f"Images need a model with one input of four axes, and this takes {listed}.")
        is_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        channels, *declared = (shape[3], *shape[1:3]) if is_last else shape[1:]
        channels = channels if isinstance(channels, int) else 3
        if channels not in (1, 3):
            raise ModelError(f"The model takes {channels} channels, and images have 1 or 3. Give it a .npz file.")
        size = _sides(given.get("size") or given.get("input_size") or DEFAULT_SIDE)
        cropped = _sides(given["crop_size"]) if given.get("crop_size") and given.get("do_center_crop", True) else None
        crop = min(cropped) / min(size) if cropped else given.get("crop_pct")
        wanted = (side, side) if side else cropped or size
        height, width = (own if isinstance(own, int) else each for own, each in zip(declared, wanted, strict=True))
        if side and (height, width) != wanted:
            raise InputError(f"The model takes images of {height} x {width}, not {side}. Leave out --image-size.")
        takes_floats = signature.dtype is None or is_float(signature.dtype)
        mean, deviation = IMAGENET if channels == 3 else ([0.0], [1.0])
        mean, deviation = (
            given.get("image_mean", given.get("mean", mean)),
            given.get("image_std", given.get("std", deviation)),
        )
        if not takes_floats or not given.get("do_normalize", True):
            mean, deviation = [0.0], [1.0]
        scale = given.get("rescale_factor", 1 / 255) if takes_floats and given.get("do_rescale", True) else 1
        resample = int(given.get("resample", RESAMPLINGS.get(given.get("interpolation", ""), 2)))
        mean, deviation = (np.resize(each, channels).astype(float).tolist() for each in (mean, deviation))
        crop = min(float(crop), 1) if crop else None
        return ImageSettings(
            next(iter(inputs)), height, width, channels, is_last, crop, resample, scale, mean, deviation
        )

    def pixels(self, path: Path) -> Array:
        image, size = open_image(path).convert("RGB" if self.channels == 3 else "L"), (self.width, self.height)
        if self.crop:
            image = _pillow("ImageOps").fit(image, size, self.resample, bleed=(1 - self.crop) / 2)
        values = np.asarray(image.resize(size, self.resample), FLOAT32).reshape(self.height, self.width, self.channels)
        scaled: Array = (values * self.scale - np.array(self.mean, FLOAT32)) / np.array(self.deviation, FLOAT32)
        return scaled if self.channels_last else scaled.transpose(2, 0, 1)


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (int(size[-2]), int(size[-1]))


def open_image(path: Path) -> Any:
    """Upright, in 8 bits, and on white where it is transparent."""
    pillow = _pillow("Image")
    try:
        with pillow.open(path) as stored:
            image = _pillow("ImageOps").exif_transpose(stored)
        if image.mode.startswith("I"):  # converting would clip 16 bits, not scale them
            image = pillow.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image
    except Exception as error:  # each format's decoder has its own errors
        raise InputError(f"The image {str(path)!r} cannot be read: {error}. Replace or remove it.") from error


def find_images(folder: Path, notes: list[str]) -> list[Path]:
    """All under the folder, in order of name. Each is decoded once, so that a bad one is named before any work."""
    suffixes, files = {*_pillow("Image").registered_extensions(), *PHOTO_SUFFIXES} - {".pdf", ".h5", ".hdf"}, []
    for parent, folders, names in os.walk(folder, followlinks=True):
        for listed in (folders, names):
            listed[:] = (each for each in listed if not each.startswith(".") and each.lower() not in CLUTTER)
        files += [Path(parent, name) for name in names]
    images = sorted(each for each in files if each.suffix.lower() in suffixes)
    if others := sorted(set(files).difference(images)):
        notes.append(f"Left out {len(others):,} files that are not images, such as {str(others[0])!r}.")
    if not images:
        raise InputError(f"{str(folder)!r} holds no images. Give a folder with a folder of images for each class.")
    for path in images:
        open_image(path)
    return images


def folder_labels(folder: Path, images: list[Path]) -> list[str]:
    parts = [each.relative_to(folder).parts for each in images]
    if loose := next((each for each in parts if len(each) == 1), None):
        raise InputError(f"The image {str(folder / loose[0])!r} has no class. Move it into a folder named for one.")
    names = {each[0].lower() for each in parts}
    if "train" in names and names <= {"train", "test", "val", "valid", "validation"}:
        raise InputError(
            f"{str(folder)!r} holds splits, not classes. Give its train folder, and another as --validation."
        )
    return [each[0] for each in parts]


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
