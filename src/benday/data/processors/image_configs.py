"""What a model's own files say about its images: those of transformers' image processors, and timm's.

A setting that a file leaves out has the default of the processor that it names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Sides = tuple[int, int]

RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # as Pillow numbers them
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
HALF = {"image_mean": 0.5, "image_std": 0.5}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
COMMON = {"size": 224, "crop_size": 224, "do_center_crop": False, "resample": BICUBIC, "do_resize": True}
COMMON |= {"do_rescale": True, "do_normalize": True}
#: With `default_to_square` off, a size of one number is that of the shorter side.
SHORTER = {"default_to_square": False}
CROPPED = {**SHORTER, "do_center_crop": True}
FAMILIES: dict[str, dict[str, Any]] = {
    "ViT": {**HALF, "resample": BILINEAR},
    "Beit": HALF,
    "Siglip": {**HALF, **SHORTER, "size": (224, 224)},
    "Pvt": IMAGENET,
    "Blip": {**OPENAI, "size": 384},
    "DeiT": {**HALF, "size": 256, "do_center_crop": True},
    **{name: {**OPENAI, **CROPPED} for name in ("CLIP", "ChineseCLIP", "Bit")},
    **{name: {**HALF, **CROPPED, "size": 256, "resample": BILINEAR} for name in ("MobileNetV1", "MobileNetV2")},
    "MobileViT": {**HALF, **CROPPED, "crop_size": 256, "do_flip_channel_order": True, "do_flip_channels": True},
    "ConvNext": {**HALF, **SHORTER, "size": 384, "crop_pct": 0.875},
    "Levit": {**IMAGENET, **CROPPED},
    "PoolFormer": {**IMAGENET, **CROPPED, "crop_pct": 0.9},
    "EfficientNet": {**HALF, "size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
}
#: From this size up, ConvNeXt's images are stretched and not cropped.
CONVNEXT_STRETCHED = 384
NAMES = ("image_processor_type", "feature_extractor_type")
#: These change no pixel of an image.
HARMLESS = ("processor_class", "do_convert_rgb", "data_format", "do_reduce_labels", "reduce_labels", "return_tensors")


@dataclass
class Processing:
    """Resize, crop the centre to `final`, multiply by `scale`, subtract the mean and divide by the deviation."""

    resized: int | Sides  # the shorter side, or both
    final: Sides
    resample: int
    scale: float
    mean: Any  # for each channel, or for all; None if nothing says
    deviation: Any
    reverses_channels: bool = False
    rounds_crop: bool = False
    keeps_ratio: bool = False


def _sides(size: Any, is_square: bool = True) -> int | Sides:
    if isinstance(size, Mapping):
        keys = sorted(key for key, value in size.items() if value)
        if keys not in (["shortest_edge"], ["height", "width"]):
            raise ValueError(f"a size by {' and '.join(keys)}")
        return int(size["shortest_edge"]) if len(keys) == 1 else (int(size["height"]), int(size["width"]))
    if isinstance(size, int):
        return (size, size) if is_square else size
    return int(size[-2]), int(size[-1])


def _both(size: int | Sides) -> Sides:
    return (size, size) if isinstance(size, int) else size


def _enlarged(size: int | Sides, share: float) -> int | Sides:
    """Return the size to resize to, so that a crop of `size` keeps that fraction of each side."""
    height, width = _both(size)
    return int(height / share) if height == width else (int(height / share), int(width / share))


def _settings(given: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    named = next((str(given[key]) for key in NAMES if given.get(key)), None)
    family = named and re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    if family and family not in FAMILIES:
        raise ValueError(f"the processor {named}, which is none of {', '.join(FAMILIES)}")
    unnamed = {"image_mean": None, "image_std": None, "resample": BILINEAR, "crop_pct": None}
    unnamed |= CROPPED if given.get("crop_size") else {}
    usual = {**COMMON, "default_to_square": True, "rescale_factor": 1 / 255} | FAMILIES.get(family or "", unnamed)
    unknown = [
        key for key, value in given.items() if value and key not in (*usual, *NAMES, *HARMLESS) and key[:1] != "_"
    ]
    if unknown := unknown + [key for key in ("do_resize", "do_flip_channels") if given.get(key) is False]:
        raise ValueError(", ".join(f"{key}: {given[key]}" for key in unknown))
    return family, usual | {key: value for key, value in given.items() if value is not None}


def from_transformers(given: Mapping[str, Any]) -> Processing:
    """Read the config of one of transformers' image processors. A ValueError names what is not understood."""
    family, own = _settings(given)
    resized = _sides(own["size"], own["default_to_square"])
    final = _both(_sides(own["crop_size"]) if own["do_center_crop"] else resized)
    if family not in (None, "ConvNext") and isinstance(resized, int) and not own["do_center_crop"]:
        raise ValueError("shortest_edge with no crop, which gives each image its own shape")
    if family == "ConvNext" and final[0] >= CONVNEXT_STRETCHED:
        resized = final
    elif own.get("crop_pct") and (family or not own["do_center_crop"]):
        resized = _enlarged(resized, own["crop_pct"])
    elif family == "Levit" and isinstance(resized, int):
        resized = int(256 / 224 * resized)
    normalizes = own["do_normalize"] and family != "MobileViT"
    mean, deviation = (own["image_mean"], own["image_std"]) if normalizes else (0, 1)
    if own.get("rescale_offset") and own["do_rescale"]:
        mean = np.add(mean, 1)
    if own.get("include_top"):
        deviation = np.multiply(deviation, own["image_std"])
    scale = float(own["rescale_factor"]) if own["do_rescale"] else 1
    return Processing(
        resized, final, int(own["resample"]), scale, mean, deviation, bool(own.get("do_flip_channel_order"))
    )


def from_timm(given: Mapping[str, Any]) -> Processing:
    """Read the `pretrained_cfg` of a timm model's config.json."""
    interpolation, mode = given.get("interpolation") or "bicubic", given.get("crop_mode") or "center"
    if interpolation not in RESAMPLINGS or mode not in ("center", "squash"):
        raise ValueError(f"interpolation: {interpolation}, crop_mode: {mode}")
    final = _both(_sides(given.get("input_size") or COMMON["size"]))
    resized = _enlarged(final, given.get("crop_pct") or 0.875)
    resized, resample = _both(resized) if mode == "squash" else resized, RESAMPLINGS.index(interpolation)
    mean, deviation = given.get("mean"), given.get("std")
    return Processing(
        resized, final, resample, 1 / 255, mean, deviation, rounds_crop=True, keeps_ratio=mode == "center"
    )
