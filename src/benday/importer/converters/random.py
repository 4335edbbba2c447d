"""Dropout and random tensors. Each call of the model draws afresh."""

import math

from benday.formats.onnx.training_marks import read_mark
from benday.importer.node import OnnxNode, converts, supported_dtype
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT32, UINT64, require
from benday.ops.arrays.random import derive_key, keep_mask, uniform
from benday.ops.arrays.reductions import best_position
from benday.ops.compose import cast, full, reshape, squeeze, unsqueeze, widen


@converts("Dropout")
def dropout(node: OnnxNode) -> list[Tensor]:
    x, purpose = node.x, node.importer.mode.purpose
    mask_dtype = BOOL if node.opset >= 10 else x.dtype
    if node.opset < 12 or read_mark(node.proto):  # these have no switch, and leave it to whoever runs them
        active = purpose == "train" and not node.get("is_test")
    else:
        active = purpose != "evaluate" and node.optional(2) is not None and bool(node.static(2).any())
    ratio = node.optional(1) or node.graph.constant(node.get("ratio", 0.5), FLOAT32)
    require(ratio.size == 1, "its ratio must be one number")
    known = ratio.uniform_value
    if not active or known == 0:
        return [x, full(node.graph, x.shape, 1, mask_dtype)]
    require(known is None or 0 <= known < 1, f"its ratio is {known}, and must be from 0 up to 1")
    ratio, key = reshape(ratio, ()), node.importer.key_for(node.proto)
    return [x.apply("Dropout", ratio, key), cast(keep_mask(key, ratio, x.shape), mask_dtype)]


@converts("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random_tensor(node: OnnxNode) -> Tensor:
    shape, key = node.x.shape if node.inputs else tuple(node["shape"]), node.importer.key_for(node.proto)
    dtype = supported_dtype(node["dtype"]) if "dtype" in node.attributes else node.x.dtype
    if "low" in node.attributes:
        return cast(uniform(key, shape) * (node["high"] - node["low"]) + node["low"], dtype)
    radius = ((1 - uniform(key, shape)).apply("Log") * -2).apply("Sqrt")
    angle = uniform(derive_key(key, node.graph.constant(1, UINT64)), shape) * (2 * math.pi)
    return cast(radius * angle.apply("Cos") * node["scale"] + node["mean"], dtype)


@converts("Bernoulli")
def bernoulli(node: OnnxNode) -> Tensor:
    """Draw ones with the given probabilities. The standard's function body draws with the opposite probability."""
    draws = cast(uniform(node.importer.key_for(node.proto), node.x.shape), widen(node.x).dtype)
    dtype = supported_dtype(node["dtype"]) if "dtype" in node.attributes else node.x.dtype
    return cast(draws.apply("Less", widen(node.x)), dtype)


@converts("Multinomial")
def multinomial(node: OnnxNode) -> Tensor:
    """Sample classes by the Gumbel-max trick: the largest of logits plus Gumbel noise is a draw from their softmax."""
    logits = unsqueeze(widen(node.x), 1)
    require(logits.rank == 3, "its input must be a matrix")
    draws = uniform(node.importer.key_for(node.proto), (logits.shape[0], node["sample_size"], logits.shape[2]))
    noisy = logits - cast((-draws.apply("Log")).apply("Log"), logits.dtype)
    return cast(squeeze(best_position(noisy, 2), 2), supported_dtype(node["dtype"]))
