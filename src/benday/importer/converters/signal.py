"""Fourier transforms, as products with a constant matrix, and the mel filter bank."""

import numpy as np

from benday.formats.onnx.limits import check_constant
from benday.importer.node import OnnxNode, converts, supported_dtype
from benday.ir.graph import Tensor
from benday.ir.types import normalize_axis, require
from benday.ops.compose import cast, iota, move_axis, reshape, take, unsqueeze, widen


def _fourier(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Transform `x` along its last axis but one. The last holds a real part, or a real and an imaginary one."""
    require(length > 0 and x.shape[-1] in (1, 2), "it needs a length above zero and a last axis of one or two")
    half, parts = length // 2 + 1, x.shape[-1]
    given = min(x.shape[-2], half if inverse and onesided else length)
    wanted = half if onesided and not inverse else length
    check_constant(2 * parts * given * wanted)
    factors = np.exp((2j if inverse else -2j) * np.pi / length * (np.outer(range(given), range(wanted)) % length))
    if inverse:
        is_mirrored = onesided & (np.arange(given) * 2 % length != 0)  # such a bin stands for its twin too
        factors *= (1 + is_mirrored[:, None]) / length
    by_part = np.stack([factors, 1j * factors][:parts], axis=1)
    matrix = np.stack([by_part.real, by_part.imag][: 1 if inverse and onesided else 2], axis=-1)
    rows = reshape(widen(take(x, {x.rank - 2: range(given)})), (*x.shape[:-2], given * parts))
    y = rows.apply("MatMul", x.graph.constant(matrix.reshape(given * parts, wanted * matrix.shape[-1]), rows.dtype))
    return cast(reshape(y, (*x.shape[:-2], *matrix.shape[2:])), x.dtype)


@converts("DFT")
def transform(node: OnnxNode) -> Tensor:
    axis = normalize_axis(int(node.static(2).item()) if node.optional(2) else node.get("axis", -2), node.x.rank)
    require(axis < node.x.rank - 1, "its axis is that of the real and imaginary parts")
    inverse, onesided, extent = bool(node["inverse"]), bool(node["onesided"]), node.x.shape[axis]
    length = int(node.static(1).item()) if node.optional(1) else 2 * (extent - 1) if inverse and onesided else extent
    return move_axis(_fourier(move_axis(node.x, axis, -2), length, inverse, onesided), -2, axis)


@converts("STFT")
def short_time_transform(node: OnnxNode) -> Tensor:
    x, step, window = node.x, int(node.static(1).item()), node.optional(2)
    x = unsqueeze(x, -1) if x.rank == 2 else x  # as PyTorch exports it
    length = int(node.static(3).item()) if node.optional(3) else window.size if window else x.shape[1]
    require(x.rank == 3 and step > 0 and 0 < length <= x.shape[1], f"frames of {length}, {step} apart, do not fit")
    shape = ((x.shape[1] - length) // step + 1, length)
    frames = x.apply("Gather", iota(node.graph, shape, 0) * step + iota(node.graph, shape, 1), axis=1)
    return _fourier(frames * reshape(window, (length, 1)) if window else frames, length, False, bool(node["onesided"]))


@converts("MelWeightMatrix")
def mel_filters(node: OnnxNode) -> Tensor:
    count, length, rate, *edges = (node.static(position).item() for position in range(5))
    check_constant((count + 2) * (length // 2 + 1))
    mels = np.linspace(np.log1p(edges[0] / 700), np.log1p(edges[1] / 700), count + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    bins, low, peak, high = np.arange(length // 2 + 1)[:, None], corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, peak - low, high - peak)
    triangles = np.maximum(1 - np.abs(bins - peak) / np.maximum(slopes, 1), 0)
    return node.graph.constant(triangles, supported_dtype(node["output_datatype"]))
