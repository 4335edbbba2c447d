"""The scatter family. Each is a scatter into the rows of a flattened tensor."""

import math

from benday.importer.converters.arithmetic import modulo
from benday.importer.converters.indexing import element_positions, slice_positions
from benday.importer.converters.reductions import real
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import INT64, is_float, require
from benday.ops.compose import along, cast, expand, full, iota, reshape
from benday.ops.control_flow.checks import checked_index

REDUCTIONS = {"none": "ScatterSet", "add": "ScatterAdd", "mul": "ScatterMul", "max": "ScatterMax", "min": "ScatterMin"}


def _scatter(node: OnnxNode, rows: Tensor, positions: Tensor) -> Tensor:
    updates = node.input(2)
    reduction = node.choice("reduction", *REDUCTIONS, "mean") if "reduction" in node.attributes else "none"
    if reduction != "mean":
        return reshape(rows.apply(REDUCTIONS[reduction], positions, updates, axis=0), node.x.shape)
    sums = real(rows).apply("ScatterAdd", positions, real(updates), axis=0)
    ones = (full(node.graph, shape, 1, sums.dtype) for shape in (rows.shape[:1], positions.shape))
    counts = next(ones).apply("ScatterAdd", positions, next(ones), axis=0)
    means = sums / along(counts, 0, rows.rank)
    return reshape(cast(means if is_float(rows.dtype) else means.apply("Floor"), rows.dtype), node.x.shape)


@converts("ScatterElements", "Scatter")
def scatter_elements(node: OnnxNode) -> Tensor:
    return _scatter(node, reshape(node.x, [node.x.size]), element_positions(node.x, node.input(1), node.axis()))


@converts("ScatterND")
def scatter_slices(node: OnnxNode) -> Tensor:
    return _scatter(node, *slice_positions(node.x, node.input(1), 0))


@converts("TensorScatter")
def scatter_into_cache(node: OnnxNode) -> Tensor:
    cache, update, axis = node.x, node.input(1), node.axis()
    require(axis > 0 and update.rank == cache.rank, "its axis is the batch's, or its update has another rank")
    shape, length = update.shape[: axis + 1], cache.shape[axis]
    starts = node.optional(2) or node.graph.constant(0, INT64)
    places = along(starts, 0, len(shape)) + iota(node.graph, shape, -1)
    places = modulo(places, length) if node.choice("mode", "linear", "circular") == "circular" else places
    positions = iota(node.graph, (*shape[:-1], 1)) * length + checked_index(places, length)
    require(shape[:-1] == cache.shape[:axis], "its update does not fit its cache")
    rows = reshape(cache, (math.prod(cache.shape[: axis + 1]), *cache.shape[axis + 1 :]))
    return reshape(rows.apply("ScatterSet", expand(positions, shape), update, axis=0), cache.shape)
