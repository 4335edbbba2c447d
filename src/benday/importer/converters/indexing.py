"""The gather family, all through one Gather."""

import math
from collections.abc import Sequence

from benday.formats.onnx.training_marks import read_mark
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Graph, Tensor
from benday.ir.types import INT64, Shape, normalize_axis, require
from benday.ops.compose import along, arange, cast, expand, iota, pick, reshape, unsqueeze, where
from benday.ops.control_flow.checks import checked_index


@converts("Gather")
def gather(node: OnnxNode) -> Tensor:
    axis = node.axis()
    index = checked_index(node.input(1), node.x.shape[axis])
    if index.value is not None and not index.rank and node.x.value is None:
        return pick(node.x, axis, int(index.value))
    rows, fixed = node.x.apply("Gather", index, axis=axis), read_mark(node.proto).get("fixed_row")
    if fixed is None or node.importer.mode.purpose != "train":
        return rows
    return where(unsqueeze(index.apply("Equal", fixed), -1), rows.apply("Detach"), rows)


@converts("Identity")
def identity(node: OnnxNode) -> Tensor:
    return node.x.apply("Detach" if read_mark(node.proto).get("detach") else "Identity")


def _flat_index(graph: Graph, coordinates: Sequence[Tensor], extents: Shape, shape: Shape) -> Tensor:
    flat = graph.constant(0, INT64)
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return expand(flat, shape)


def _own_position(like: Tensor, shape: Shape, axis: int) -> Tensor:
    return along(arange(like.graph, shape[axis]), axis, len(shape))


def element_positions(data: Tensor, index: Tensor, axis: int) -> Tensor:
    """Return where in the flattened data each index of GatherElements points."""
    fits = index.rank == data.rank and all(
        other == axis or index.shape[other] <= data.shape[other] for other in range(data.rank)
    )
    require(fits, f"indices of shape {list(index.shape)} do not fit data of shape {list(data.shape)}")
    checked = checked_index(index, data.shape[axis])
    coordinates = [checked if other == axis else _own_position(index, index.shape, other) for other in range(data.rank)]
    return _flat_index(data.graph, coordinates, data.shape, index.shape)


def slice_positions(data: Tensor, index: Tensor, batch_axes: int) -> tuple[Tensor, Tensor]:
    """Return the data with the axes that GatherND indexes flattened into one, and where along it each index points."""
    require(
        index.rank and 0 <= batch_axes < index.rank, f"batch_dims is {batch_axes}, for indices of rank {index.rank}"
    )
    shape, indexed = index.shape[:-1], batch_axes + index.shape[-1]
    fits = indexed <= data.rank and shape[:batch_axes] == data.shape[:batch_axes]
    require(fits, f"indices of shape {list(index.shape)} do not fit data of shape {list(data.shape)}")
    coordinates = [_own_position(index, shape, axis) for axis in range(batch_axes)]
    for position, extent in enumerate(data.shape[batch_axes:indexed]):
        coordinates.append(checked_index(pick(index, index.rank - 1, position), extent))
    rows = reshape(data, (math.prod(data.shape[:indexed]), *data.shape[indexed:]))
    return rows, _flat_index(data.graph, coordinates, data.shape[:indexed], shape)


@converts("GatherElements")
def gather_elements(node: OnnxNode) -> Tensor:
    return reshape(node.x, [node.x.size]).apply("Gather", element_positions(node.x, node.input(1), node.axis()), axis=0)


@converts("GatherND")
def gather_slices(node: OnnxNode) -> Tensor:
    rows, positions = slice_positions(node.x, node.input(1), node.get("batch_dims", 0))
    return rows.apply("Gather", positions, axis=0)


@converts("ReverseSequence")
def reverse_sequence(node: OnnxNode) -> Tensor:
    x, time, batch = node.x, node["time_axis"], node["batch_axis"]
    require({time, batch} == {0, 1} and node.input(1).shape == (x.shape[batch],), "it needs a length for each row")
    lengths, steps = along(node.input(1), batch, x.rank), iota(node.graph, x.shape, time)
    sources = expand(where(steps.apply("Less", lengths), lengths - 1 - steps, steps), x.shape)
    return reshape(x, [x.size]).apply("Gather", element_positions(x, sources, time), axis=0)


@converts("OneHot")
def one_hot(node: OnnxNode) -> Tensor:
    depth, values, axis = int(node.static(1).item()), node.input(2), normalize_axis(node["axis"], node.x.rank + 1)
    require(values.shape == (2,), "it needs two values")
    index = unsqueeze(cast(node.x, INT64), axis)
    index = where(index.apply("Less", 0), index + depth, index) if node.opset >= 11 else index
    classes = along(iota(node.graph, (depth,)), axis, index.rank)
    return where(classes.apply("Equal", index), pick(values, 0, 1), pick(values, 0, 0))
