"""Normalization."""

from benday.formats.onnx.limits import check_constant
from benday.formats.onnx.training_marks import read_mark
from benday.importer.converters.reductions import norm
from benday.importer.node import OnnxNode, converts, supported_dtype
from benday.ir.graph import Tensor
from benday.ir.types import normalize_axis, require
from benday.ops.compose import along, cast, mean, move_axis, reshape, total, where, widen
from benday.ops.layers.normalization import by_channel
from benday.ops.layers.windows import Sliding


@converts("LayerNormalization", "RMSNormalization")
def layer_normalization(node: OnnxNode) -> list[Tensor]:
    node.default_as("LayerNormalization", 17)  # onnxruntime's optimizer writes it at any opset
    x, scale = node.x, node.input(1)
    attributes = {"axes": tuple(range(node.axis(), x.rank)), "epsilon": node["epsilon"]}
    y, average, variance = node.graph.emit_all(
        node.proto.op_type, [x, scale, node.optional(2) or x.like(0)], attributes
    )
    stashed = supported_dtype(node["stash_type"])
    return [cast(y, scale.dtype), cast(average, stashed), cast(1 / (variance + node["epsilon"]).apply("Sqrt"), stashed)]


@converts("BatchNormalization")
def batch_normalization(node: OnnxNode) -> list[Tensor]:
    x, mode = node.x, node.importer.mode
    require(x.rank >= 2, "its input needs a batch axis and a channel axis")
    per_channel = bool(node.get("spatial", 1))
    shape = x.shape[1:2] if per_channel else x.shape[1:]
    for tensor in node.operands[1:]:
        require(tensor.shape == shape, f"{tensor.name!r} has shape {list(tensor.shape)}, not {list(shape)}")
    scale, bias, *running = (along(operand, 1, x.rank) if per_channel else operand for operand in node.operands[1:])
    file_trains = bool(node["training_mode"]) if node.opset >= 14 else node.wants(1) and not node.get("is_test")
    is_marked = bool(read_mark(node.proto))
    file_trains = mode.purpose == "train" if is_marked else file_trains
    trains = {"file": file_trains, "train": True, "frozen": False}[mode.batch_norm] and mode.purpose != "evaluate"
    if trains and mode.purpose == "train" and not x.size and not node.importer.is_nested:
        for name, old in zip(node.proto.input[3:], node.operands[3:], strict=True):
            mode.statistics.setdefault(name, old)  # the other ranks may have rows
    if not trains or not x.size:
        wide = widen(x)
        scale, bias, average, variance = (cast(tensor, wide.dtype) for tensor in (scale, bias, *running))
        y = (wide - average) * (scale / (variance + node["epsilon"]).apply("Sqrt")) + bias
        return [cast(y, x.dtype), *node.operands[3:] * 2]

    attributes = {"axes": (0, *range(2, x.rank)) if per_channel else (0,), "epsilon": node["epsilon"]}
    operands = [x, *(cast(tensor, widen(x).dtype) for tensor in (scale, bias))]
    y, *of_batch = node.graph.emit_all("BatchNormalization", operands, attributes)
    of_batch = [cast(reshape(new, shape), old.dtype) for new, old in zip(of_batch, node.operands[3:], strict=True)]
    if is_marked and (count := x.size // x.shape[1]) > 1:  # PyTorch keeps the unbiased variance
        of_batch[1] = of_batch[1] * (count / (count - 1))
    momentum, outputs = node["momentum"], [y]
    for name, old, new in zip(node.proto.input[3:], node.operands[3:], of_batch, strict=True):
        outputs.append(old * momentum + new * (1 - momentum))
        if mode.purpose == "train":
            require(not node.importer.is_nested, "running statistics cannot be updated inside a loop or a branch")
            with node.graph.scoped(phase="update"):  # a module that is called twice updates them twice
                mode.statistics[name] = mode.statistics.get(name, old) * momentum + new * (1 - momentum)
    return [*outputs, *of_batch]


@converts("InstanceNormalization", "GroupNormalization")
def group_normalization(node: OnnxNode) -> Tensor:
    x = node.x
    require(x.rank >= 2, "its input needs a batch axis and a channel axis")
    groups = node.get("num_groups", x.shape[1])
    require(groups > 0 and x.shape[1] % groups == 0, f"{x.shape[1]} channels do not make {groups} groups")
    for tensor in node.operands[1:]:  # opset 18 has one for each group, and later ones for each channel
        require(tensor.size in (groups, x.shape[1]), f"{tensor.name!r} does not fit {x.shape[1]} channels")
    factors = (by_channel(operand, x) for operand in node.operands[1:])
    return x.apply("GroupNormalization", *factors, axes=tuple(range(2, x.rank)), epsilon=node["epsilon"], groups=groups)


@converts("LpNormalization")
def unit_length(node: OnnxNode) -> Tensor:
    x = widen(node.x)
    length = norm(x, node["p"], lambda tensor: total(tensor, [node.axis()]))
    return cast(x / where(length.apply("Equal", 0), 1, length), node.x.dtype)


@converts("LRN")
def local_response(node: OnnxNode) -> Tensor:
    x, size = move_axis(widen(node.x), 1, -1), node["size"]
    require(size > 0, f"its size is {size}")
    check_constant(size)
    sliding = Sliding(x.shape[-1:], x.shape[-1:], (size,), (1,), (1,), ((size - 1) // 2,))
    energy = (x * x).apply("SumPool", sliding=sliding) * (node["alpha"] / size) + node["bias"]
    return cast(move_axis(x * energy.apply("Pow", -node["beta"]), -1, 1), node.x.dtype)


@converts("MeanVarianceNormalization")
def standardize(node: OnnxNode) -> Tensor:
    """Standardize `x` from its deviations.

    The standard's function body subtracts two large squares, which loses a small variance.
    """
    x, axes = widen(node.x), [normalize_axis(axis, node.x.rank) for axis in node["axes"]]
    deviation = x - mean(x, axes)
    spread = norm(deviation, 2, lambda tensor: mean(tensor, axes))
    return cast(deviation / (spread + node.get("epsilon", 1e-9)), node.x.dtype)
