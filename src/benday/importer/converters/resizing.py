"""Resize and Upsample. Along each axis in turn, an element is a weighted sum of a few gathered ones."""

import math
from collections.abc import Callable

import numpy as np

from benday.formats.onnx.limits import check_constant
from benday.importer.converters.reductions import real
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import Array, highest, is_float, lowest, normalize_axis, require
from benday.ops.compose import along, cast, full, where
from benday.ops.layers.resizing import gather_taps, interpolation_taps, weighted_taps

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _given(node: OnnxNode, position: int) -> list[float]:
    tensor = node.optional(position)
    return node.static(position).reshape(-1).tolist() if tensor and tensor.size else []


def _targets(node: OnnxNode, extents: list[int]) -> list[tuple[int, float]]:
    """Return the new extent and the scale of each axis."""
    if "height_scale" in node.attributes:
        scales = [1, 1, node["height_scale"], node["width_scale"]]
    else:
        scales = node.get("scales") or _given(node, 1 if node.opset < 11 else 2)
    sizes = [int(size) for size in _given(node, 3)]
    require(len(scales) + len(sizes) == len(extents), f"it needs either scales or sizes, for {len(extents)} axes")
    if scales:
        require(all(0 < scale < math.inf for scale in scales), f"its scales are {scales}")
        # In float32, as the scales are: 0.7 of 10 is then 7.
        return [(int(np.float32(n) * np.float32(scale)), scale) for n, scale in zip(extents, scales, strict=True)]
    scales = [size / extent if extent else 1 for size, extent in zip(sizes, extents, strict=True)]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return list(zip(sizes, scales, strict=True))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [(int(extent * scale + 0.5), scale) for extent in extents]


def _sources(mode: str, old: int, new: int, scale: float, region: tuple[float, float]) -> Array:
    """Return where on the old axis each new element lies."""
    places = np.arange(new, dtype=np.float64)
    centred = (places + 0.5) / scale - 0.5
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = region
        if new == 1:
            return places + (0 if mode == "align_corners" else (start + end) * (old - 1) / 2)
        return start * (old - 1) + places * (end - start) * (old - 1) / (new - 1)
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred * (new > 1),
        "asymmetric": places / scale,
        "tf_half_pixel_for_nn": centred + 0.5,
    }[mode]


def _taps(node: OnnxNode, sources: Array, old: int, scale: float) -> tuple[Array, Array]:
    """Return, for each new element, the old ones that it sums and their weights."""
    stretch = min(scale, 1) if node.get("antialias") else 1
    is_cubic = node["mode"] == "cubic"
    check_constant(2 * math.ceil((2 if is_cubic else 1) / stretch) * len(sources))
    coefficient = node["cubic_coeff_a"] if is_cubic else 0
    return interpolation_taps(sources, old, is_cubic, coefficient, stretch, bool(node.get("exclude_outside")))


@converts("Resize", "Upsample")
def resize(node: OnnxNode) -> Tensor:
    is_nearest = node.choice("mode", "nearest", "linear", "bilinear", "cubic") == "nearest"
    x = node.x if is_nearest else real(node.x)
    axes = [normalize_axis(axis, x.rank) for axis in node.get("axes", range(x.rank))]
    mode = node.get("coordinate_transformation_mode", "asymmetric")
    corners = (_given(node, 1) if mode == "tf_crop_and_resize" else []) or [0] * len(axes) + [1] * len(axes)
    require(len(corners) == 2 * len(axes) and np.isfinite(corners).all(), f"its roi is {corners}")
    masks = []
    for position, (new, scale) in enumerate(_targets(node, [x.shape[axis] for axis in axes])):
        axis, old = axes[position], x.shape[axes[position]]
        require(new == 0 or (new > 0 and old), f"it cannot resize {old} elements to {new}")
        if not new:
            x = full(node.graph, (*x.shape[:axis], 0, *x.shape[axis + 1 :]), 0, x.dtype)
            continue
        check_constant(new)
        sources = _sources(mode, old, new, scale, (corners[position], corners[position + len(axes)]))
        if new == old and np.array_equal(sources, np.arange(new)):
            continue
        if is_nearest:
            rounding = ROUNDINGS[node.get("nearest_mode", "floor" if scale >= 1 else "ceil")]
            x = gather_taps(x, axis, rounding(sources.astype(np.float32)))  # a near tie stands for a tie
        else:
            x = weighted_taps(x, axis, *_taps(node, sources, old, scale))
        if mode == "tf_crop_and_resize":
            masks.append(along(node.graph.constant((sources >= 0) & (sources <= old - 1)), axis, x.rank))
    for is_inside in masks:
        x = where(is_inside, x, node["extrapolation_value"])
    if is_float(x.dtype) and not is_float(dtype := node.x.dtype):
        x = x.apply("Round").apply("Max", lowest(dtype)).apply("Min", highest(dtype))
    return cast(x, node.x.dtype)
