"""Ops that read an image between its pixels, at places that come from data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from benday.importer.converters.arithmetic import modulo
from benday.importer.converters.spatial import sliding_of, with_bias
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import INT64, require
from benday.ops.compose import (
    along,
    cast,
    einsum,
    expand,
    iota,
    mean,
    move_axis,
    pick,
    reduce,
    reshape,
    unsqueeze,
    where,
    widen,
)
from benday.ops.control_flow.checks import checked_index

CUBIC = -0.75


@dataclass
class Taps:
    """Along one axis of an image: the pixels around each place, and their weights. The last axis lists them."""

    pixels: Tensor
    weights: Tensor

    @staticmethod
    def around(places: Tensor, mode: str = "linear") -> "Taps":
        places = unsqueeze(places, -1)
        if mode == "nearest":
            return Taps(places.apply("Round"), places.like(1))
        below = places.apply("Floor")
        rest = places - below
        steps = places.graph.constant([0, 1] if mode == "linear" else [-1, 0, 1, 2], places.dtype)
        distance = where(steps.apply("Greater", 0), steps - rest, rest - steps)
        if mode == "linear":
            return Taps(below + steps, 1 - distance)
        near = ((CUBIC + 2) * distance - (CUBIC + 3)) * distance * distance + 1
        far = CUBIC * (distance - 1) * (distance - 2) * (distance - 2)
        return Taps(below + steps, where(places.graph.constant([False, True, True, False]), near, far))

    def zero_outside(self, extent: int) -> "Taps":
        return Taps(self.pixels, where(_is_within(self.pixels, 0, extent - 1), self.weights, 0))


def _is_within(x: Tensor, low: float, high: float) -> Tensor:
    return x.apply("GreaterOrEqual", low).apply("And", x.apply("LessOrEqual", high))


def _clamped(x: Tensor, extent: int) -> Tensor:
    return where(x.apply("LessOrEqual", 0), 0, where(x.apply("GreaterOrEqual", extent - 1), extent - 1, x))


def _sample(images: Tensor, chosen: Tensor, axes: Sequence[Taps], combine: str = "ReduceSum") -> Tensor:
    """Sample [image, channel, *space] at the taps of the `chosen` images, giving [*places, channel]."""
    require(all(images.shape[2:]), "its image is empty")
    count = len(axes)
    flat, weights = reshape(chosen, (*chosen.shape, *[1] * count)), images.like(1)
    for axis, (taps, extent) in enumerate(zip(axes, images.shape[2:], strict=True)):
        shape = (*taps.pixels.shape[:-1], *(taps.pixels.shape[-1] if other == axis else 1 for other in range(count)))
        # The last clamp is on integers, which holds for a NaN too.
        pixels = cast(_clamped(taps.pixels, extent), INT64).apply("Max", 0).apply("Min", extent - 1)
        flat = flat * extent + reshape(pixels, shape)
        weights = weights * reshape(expand(taps.weights, taps.pixels.shape), shape)
    rows = reshape(move_axis(images, 1, -1), (images.shape[0] * math.prod(images.shape[2:]), images.shape[1]))
    terms = rows.apply("Gather", flat, axis=0) * unsqueeze(weights, -1)
    return reduce(combine, terms, range(-count - 1, -1), keepdims=False)


def _reflected(x: Tensor, low: float, high: float) -> Tensor:
    if high <= low:
        return x * 0
    folded = modulo(x - low, x.like(2 * (high - low)))
    return where(folded.apply("Greater", high - low), 2 * (high - low) - folded, folded) + low


@converts("GridSample")
def grid_sample(node: OnnxNode) -> Tensor:
    x = widen(node.x)
    grid, margin = cast(node.input(1), x.dtype), 0 if node["align_corners"] else 0.5
    require(x.rank == grid.rank == grid.shape[-1] + 2 and x.shape[0] == grid.shape[0], "its grid does not fit")
    mode = node.choice("mode", "nearest", "linear", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding, axes = node.choice("padding_mode", "zeros", "border", "reflection"), []
    for axis, extent in enumerate(x.shape[2:]):
        low, high = -margin, extent - 1 + margin
        places = (pick(grid, grid.rank - 1, x.rank - 3 - axis) + 1) * ((high - low) / 2) + low
        if padding != "zeros" and mode != "cubic":
            places = _clamped(_reflected(places, low, high) if padding == "reflection" else places, extent)
        taps = Taps.around(places, mode)
        if padding == "reflection" and mode == "cubic":
            taps.pixels = _reflected(taps.pixels, low, high)
        axes.append(taps.zero_outside(extent) if padding == "zeros" else taps)
    return cast(move_axis(_sample(x, iota(node.graph, grid.shape[:-1], 0), axes), -1, 1), node.x.dtype)


@converts("RoiAlign")
def align_regions(node: OnnxNode) -> Tensor:
    x, ratio = widen(node.x), node["sampling_ratio"]
    require(x.rank == 4 and node.input(1).shape == (node.input(2).size, 4), "it takes images and four numbers a region")
    require(ratio > 0, "with sampling_ratio 0 the number of samples depends on data, so export with a fixed ratio")
    is_centred = node.get("coordinate_transformation_mode") == "half_pixel"
    corners, axes = cast(node.input(1), x.dtype) * node["spatial_scale"] - 0.5 * is_centred, []
    bins = (node["output_height"], node["output_width"])
    for axis, extent in enumerate(x.shape[2:]):  # places are [region, row, column, sample row, sample column]
        start, end = (along(pick(corners, 1, base - axis), 0, 5) for base in (1, 3))
        length = end - start if is_centred else (end - start).apply("Max", 1)
        own_bin, sample = (iota(node.graph, (1, *bins, ratio, ratio), base + axis, x.dtype) for base in (1, 3))
        places = start + (own_bin + (sample + 0.5) / ratio) * (length / bins[axis])
        taps = Taps.around(_clamped(places, extent))
        axes.append(Taps(taps.pixels, where(unsqueeze(_is_within(places, -1, extent), -1), taps.weights, 0)))
    chosen, is_max = along(checked_index(node.input(2), x.shape[0]), 0, 5), node.choice("mode", "avg", "max") == "max"
    samples = _sample(x, chosen, axes, "ReduceMax" if is_max else "ReduceSum")
    y = reduce("ReduceMax", samples, (3, 4), False) if is_max else mean(samples, (3, 4), False)
    return cast(move_axis(y, -1, 1), node.x.dtype)


@converts("MaxRoiPool")
def pool_regions(node: OnnxNode) -> Tensor:
    regions, bins = widen(node.input(1)), node["pooled_shape"]
    require(node.x.rank == 4 and regions.shape[1:] == (5,), "it takes images and five numbers a region")
    y = node.x.apply("Gather", checked_index(cast(pick(regions, 1, 0), INT64), node.x.shape[0]), axis=0)
    corners = ((regions * node["spatial_scale"]).apply("Abs") + 0.5).apply("Floor") * regions.apply("Sign")
    for axis in (2, 3):  # each becomes an axis of bins and one of pixels, which is then reduced
        start, end = (along(pick(corners, 1, base - axis), 0, 5) for base in (4, 6))
        shape = (*y.shape[:axis], bins[axis - 2], *y.shape[axis:])
        own_bin, pixel = (iota(node.graph, shape, dimension, regions.dtype) for dimension in (axis, axis + 1))
        length, offset = (end - start + 1).apply("Max", 1) / bins[axis - 2], pixel - start
        is_in = offset.apply("GreaterOrEqual", (own_bin * length).apply("Floor"))
        is_in = is_in.apply("And", offset.apply("Less", (own_bin + 1) * length))
        y = reduce("ReduceMax", where(is_in, unsqueeze(y, axis), -math.inf), [axis + 1], keepdims=False)
    return where(y.apply("Equal", -math.inf), 0, y)


@converts("DeformConv")
def deformable_convolution(node: OnnxNode) -> Tensor:
    x, weights, mask = widen(node.x), widen(node.input(1)), node.optional(4)
    sliding, _ = sliding_of(node, weights.shape[2:])
    batch, fields, group, rank = x.shape[0], node.get("offset_group", 1), node.get("group", 1), sliding.rank
    shape = (batch * fields, *sliding.kernel, *sliding.positions)
    offsets, axes = reshape(widen(node.input(2)), (*shape[: rank + 1], rank, *sliding.positions)), []
    for axis, extent in enumerate(sliding.space):
        tap, window = (iota(node.graph, shape, base + axis, x.dtype) for base in (1, 1 + rank))
        regular = window * sliding.strides[axis] + tap * sliding.dilations[axis] - sliding.before[axis]
        axes.append(Taps.around(regular + pick(offsets, rank + 1, axis)).zero_outside(extent))
    images = reshape(x, (batch * fields, x.shape[1] // fields, *sliding.space))
    samples = move_axis(_sample(images, iota(node.graph, shape, 0), axes), -1, 1)
    samples = samples * unsqueeze(reshape(widen(mask), shape), 1) if mask else samples
    depth = math.prod(weights.shape[1:])
    columns = reshape(samples, (batch, group, depth, math.prod(sliding.positions)))
    filters = reshape(weights, (group, weights.shape[0] // group, depth))
    y = einsum(((0, 1, 2, 3), (1, 4, 2), (0, 1, 4, 3)), columns, filters)
    return with_bias(cast(reshape(y, (batch, weights.shape[0], *sliding.positions)), node.x.dtype), node.optional(3))
