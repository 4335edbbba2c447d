"""Tells constants from parameters by their values and readers, where a file has lost the difference.

Optimizers and converters turn Constant nodes and folded values into initializers.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import FileNode
from benday.importer.support import INTEGER_OPS
from benday.ir.types import FLOAT16, FLOAT64, Array, is_float

Use = tuple[FileNode, int]

#: By op type, the inputs that are a layer's weights.
WEIGHTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "MatMul", "FusedMatMul", "Gemm", "FusedGemm"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
}
NORMS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")
TAKING_CONSTANTS = ("Max", "Min", "Clip", "Where", "Pow", "Mod")
FROM_CONSTANT_NODE = re.compile(r"/(.*/)?Constant(OfShape)?(_\d+)?_output_0|ortshared_.*")
#: The names that tools give to numbers which no module holds.
UNNAMED = re.compile(
    r"const"
    r"|^val_|^onnx::|^/|^_?\d+$|^(scalar|lifted)_tensor"  # PyTorch
    r"|/[xy](:0|__\d+)?$"  # TensorFlow
    r"|^auto[._]cast[._]|^p2o\.|(^|[._])tmp_\d+$|^(full|cast)[._]\d+$"  # Paddle
    r"|^_v_\d+$",  # graph simplifiers
    re.IGNORECASE,
)
STATISTIC = re.compile(r"(.*[._])?(mean|std)")
WAVE_ROWS, FEWEST_WAVE_ROWS = 64, 5


def is_layer_weight(uses: Sequence[Use]) -> bool:
    return any(position in WEIGHTS.get(node.op_type, ()) for node, position in uses)


def is_plain_product(node: FileNode) -> bool:
    """Return whether the node multiplies the rows of its first input by its second."""
    if node.op_type == "FusedMatMul":
        return not any(map(node.attribute, ("transA", "transBatchA", "transBatchB")))
    return node.op_type in ("MatMul", "Gemm") and not node.domain


def _holds_mask(array: Array) -> bool:
    """Return whether the array has a value that no softmax survives, or one value on each side of a diagonal."""
    with np.errstate(invalid="ignore"):
        if float(array.min()) <= (-65504 if array.dtype == FLOAT16 else -1e9):
            return True
    if array.ndim < 2 or array.size != array.shape[-1] ** 2 or not 2 < array.shape[-1] == array.shape[-2]:
        return False
    square = array.reshape(array.shape[-2:])
    if square[0, 0] != square[-1, 0] or square[0, 0] == square[0, -1]:
        return False
    return bool(np.array_equal(square, np.where(np.tri(len(square), dtype=bool), square[0, 0], square[0, -1])))


def _holds_waves(array: Array) -> bool:
    """Return whether each column is a sine or cosine of the row's number.

    Each row then follows from the two before it.
    """
    table = np.squeeze(array)
    if table.ndim != 2 or len(table) < FEWEST_WAVE_ROWS:
        return False
    rows = table[:WAVE_ROWS].astype(FLOAT64)
    if not np.isfinite(rows).all():
        return False
    middle, around = rows[1:-1], rows[2:] + rows[:-2]
    twice_cosine = (middle * around).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
    tolerance = np.abs(rows).max() * (2e-2 if array.dtype.itemsize == 2 else 1e-4)
    oscillates = np.any((np.abs(twice_cosine) < 1.99) & (np.ptp(rows, axis=0) > 10 * tolerance))
    return bool(oscillates and np.abs(around - twice_cosine * middle).max() <= tolerance)


class Constants:
    """Decides which of a graph's float initializers are constants, by their names, values and readers."""

    def __init__(self, onnx_graph: OnnxGraph, uses: Mapping[str, Sequence[Use]]) -> None:
        self._arrays, self._uses = onnx_graph.arrays, uses
        self._is_from_sklearn = onnx_graph.producer == "skl2onnx"
        self._producers = onnx_graph.all_producers

    def reason(self, name: str) -> str | None:
        """Return why a float initializer with at least one axis is not a parameter, or None if it may be one."""
        array, uses = self._arrays[name], self._uses.get(name, ())
        if is_layer_weight(uses) or not array.size:
            return None
        if FROM_CONSTANT_NODE.fullmatch(name):
            return "an optimizer made it from a Constant node"
        if uses and all(map(self._scales_integers, uses)):
            return "it scales a quantized weight"
        if uses and all(node.op_type in INTEGER_OPS for node, _ in uses):
            return "only ops that compute on integers read it"
        if self._is_from_sklearn:
            return None if any(map(self._is_bias, uses)) else "scikit-learn's layers have only a weight and a bias"
        if STATISTIC.fullmatch(name) and all(node.op_type in ("Sub", "Div") and position for node, position in uses):
            return "it is a statistic that values are standardized with"
        if _holds_waves(array):
            return "it is a table of sines and cosines"
        is_table = any(node.op_type == "Gather" and not position for node, position in uses) and array.ndim == 2
        if not is_table and _holds_mask(array):
            return "it holds the values of a mask"
        if array.size == 1 and not self._is_single_parameter(name, uses):
            return "a single number, taken to be a constant"
        return None

    def _operand_beside(self, use: Use) -> FileNode | None:
        node, position = use
        return self._producers.get(node.inputs[1 - position]) if len(node.inputs) == 2 else None

    def _scales_integers(self, use: Use) -> bool:
        node = self._operand_beside(use) if use[0].op_type == "Mul" else None
        if node and node.op_type == "DynamicQuantizeLinear":  # the weight's scale times the activations'
            return True
        while node and node.op_type in ("Cast", "Sub", "Reshape"):
            if (source := self._arrays.get(node.inputs[0])) is not None:
                return not is_float(source.dtype) and source.size > 1
            node = self._producers.get(node.inputs[0])
        return False

    def _is_bias(self, use: Use) -> bool:
        if use[0].op_type != "Add":
            return use[0].op_type in WEIGHTS
        layer = self._operand_beside(use)
        return layer is not None and layer.op_type in WEIGHTS

    def _is_single_parameter(self, name: str, uses: Sequence[Use]) -> bool:
        """Return whether a single number is a parameter.

        It is if it is the bias or slope of a layer with one output, or a gate that has one reader and a name of its
        own.
        """
        if all(map(self._belongs_to_layer, uses)):
            return True
        return len(uses) == 1 and uses[0][0].op_type not in TAKING_CONSTANTS and not UNNAMED.search(name)

    def _belongs_to_layer(self, use: Use) -> bool:
        node, position = use
        if node.op_type != "Add":
            return position > 0 and node.op_type in (*WEIGHTS, *NORMS, "PRelu")
        layer = self._operand_beside(use)
        weight = self._arrays.get(layer.inputs[1]) if layer and layer.op_type in WEIGHTS else None
        if layer is None or weight is None:
            return False
        is_first = layer.op_type in ("Conv", "FusedConv") or layer.attribute("transB")
        return weight.ndim == 1 or weight.shape[0 if is_first else 1 if layer.op_type == "ConvTranspose" else -1] == 1
