"""Activations, normalization and dropout."""

import math

from benday.ir.graph import Tensor
from benday.ir.types import BOOL, FLOAT32, require
from benday.onnx_io.node import Node, converts, supported_dtype
from benday.ops.compose import along, cast, full, reshape, widen
from benday.ops.random import keep_mask


@converts("Softmax", "LogSoftmax")
def softmax(node: Node) -> Tensor:
    x, axis = node.x, node.axis()
    if node.opset >= 13 or axis == x.rank - 1:
        return x.apply(node.proto.op_type, axis=axis)
    rows = reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))  # older opsets flatten from the axis on
    return reshape(rows.apply(node.proto.op_type, axis=axis), x.shape)


@converts("Gelu")
def gelu(node: Node) -> Tensor:
    require(node["approximate"] in ("none", "tanh"), f"approximate is {node['approximate']!r}, not 'none' or 'tanh'")
    return node.x.apply("Gelu", approximate=node["approximate"])


@converts("LayerNormalization", "RMSNormalization")
def layer_normalization(node: Node) -> list[Tensor]:
    x, scale = node.x, node.input(1)
    attributes = {"axes": tuple(range(node.axis(), x.rank)), "epsilon": node["epsilon"]}
    y, mean, variance = node.graph.emit_all(node.proto.op_type, [x, scale, node.optional(2) or x.like(0)], attributes)
    stashed = supported_dtype(node["stash_type"])
    return [cast(y, scale.dtype), cast(mean, stashed), cast(1 / (variance + node["epsilon"]).apply("Sqrt"), stashed)]


@converts("BatchNormalization")
def batch_normalization(node: Node) -> list[Tensor]:
    x, mode = node.x, node.importer.mode
    require(x.rank >= 2, "its input needs a batch axis and a channel axis")
    per_channel = bool(node.get("spatial", 1))
    shape = x.shape[1:2] if per_channel else x.shape[1:]
    for tensor in node.operands[1:]:
        require(tensor.shape == shape, f"{tensor.name!r} has shape {list(tensor.shape)}, not {list(shape)}")
    scale, bias, *running = (along(each, 1, x.rank) if per_channel else each for each in node.operands[1:])
    file_trains = bool(node["training_mode"]) if node.opset >= 14 else node.wants(1)
    trains = {"file": file_trains, "train": True, "frozen": False}[mode.batch_norm] and mode.purpose != "evaluate"
    if not trains or not x.size:
        wide = widen(x)
        scale, bias, mean, variance = (cast(each, wide.dtype) for each in (scale, bias, *running))
        y = (wide - mean) * (scale / (variance + node["epsilon"]).apply("Sqrt")) + bias
        return [cast(y, x.dtype), *node.operands[3:] * 2]

    attributes = {"axes": (0, *range(2, x.rank)) if per_channel else (0,), "epsilon": node["epsilon"]}
    operands = [x, *(cast(each, widen(x).dtype) for each in (scale, bias))]
    y, *of_batch = node.graph.emit_all("BatchNormalization", operands, attributes)
    of_batch = [cast(reshape(each, shape), old.dtype) for each, old in zip(of_batch, node.operands[3:], strict=True)]
    momentum, outputs = node["momentum"], [y]
    for name, old, new in zip(node.proto.input[3:], node.operands[3:], of_batch, strict=True):
        outputs.append(old * momentum + new * (1 - momentum))
        if mode.purpose == "train":
            require(not node.importer.is_nested, "running statistics cannot be updated inside a loop or a branch")
            with node.graph.scoped(phase="update"):  # a module that is called twice updates them twice
                mode.statistics[name] = mode.statistics.get(name, old) * momentum + new * (1 - momentum)
    return [*outputs, *of_batch]


@converts("Dropout")
def dropout(node: Node) -> list[Tensor]:
    x, purpose = node.x, node.importer.mode.purpose
    mask_dtype = BOOL if node.opset >= 10 else x.dtype
    if node.opset < 12:  # these have no switch, and leave it to whoever runs them
        active = purpose == "train"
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
