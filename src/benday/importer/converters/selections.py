"""Ops whose shapes follow their values. They are worked out at compile time, so those values must be known then."""

import numpy as np

from benday.formats.onnx.limits import check_constant
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import INT64, require
from benday.ops.compose import reshape

#: Op type to the input that must not depend on data.
DECIDED_BY = {"NonZero": 0, "Unique": 0, "Compress": 1}


@converts("NonZero")
def nonzero(node: OnnxNode) -> Tensor:
    check_constant(node.x.size * node.x.rank)
    return node.graph.constant(np.argwhere(node.static(0)).T, INT64)


@converts("Compress")
def compress(node: OnnxNode) -> Tensor:
    x, axis = (node.x, node.axis()) if "axis" in node.attributes else (reshape(node.x, [node.x.size]), 0)
    chosen = np.flatnonzero(node.static(1))
    require(not chosen.size or chosen[-1] < x.shape[axis], "its condition is longer than the axis")
    return x.apply("Gather", node.graph.constant(chosen, INT64), axis=axis)


@converts("Unique")
def unique(node: OnnxNode) -> list[Tensor]:
    axis = node.axis() if "axis" in node.attributes else None
    values, firsts, inverse, counts = np.unique(node.static(0), True, True, True, axis=axis)
    order = np.arange(len(firsts)) if node["sorted"] else np.argsort(firsts)
    results = np.take(values, order, axis or 0), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [node.graph.constant(result) for result in results]
