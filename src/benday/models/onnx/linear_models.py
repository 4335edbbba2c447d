"""Spells ai.onnx.ml's linear models in standard ops, with the weights that their attributes held as initializers.

They then train, take adapters or a new head, and are written out like any other layer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.formats.onnx.editing import has_broadcasting, replace_nodes
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import FLOAT_CODE, FileNode, NewNode
from benday.importer.node import TABULAR
from benday.importer.support import LINEAR_FORMS
from benday.ir.types import FLOAT32, FLOAT64, INT64, Array

SQUASHING = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}


def spell_out_linear_models(onnx_graph: OnnxGraph) -> None:
    """Replace each linear model's node by standard ops.

    A node in a form that is not implemented stays, and is refused if something needs it.
    """
    nodes = [node for node in onnx_graph.nodes if node.domain == TABULAR and node.op_type in LINEAR_FORMS]
    nodes = [node for node in nodes if _is_implemented(node)]
    if not nodes or not has_broadcasting(onnx_graph):
        return
    taken, spelled = onnx_graph.all_tensor_names, {}
    for node in nodes:
        try:
            spelled[node.outputs] = _Spelling(onnx_graph, node, taken).nodes
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ModelError(
                f"The attributes of the {node.op_type} node that yields {list(node.outputs)} do not fit each other "
                f"({error}). Export the model again."
            ) from error
        onnx_graph.repairs.append(f"Spelled a {node.op_type} node in standard ops, so that its weights can train.")
    replace_nodes(onnx_graph, spelled)


def _classes(node: FileNode) -> Array:
    names = node.attribute("classlabels_strings")
    return np.array(names, object) if names else np.array(node.attribute("classlabels_ints", ()), INT64)


def _is_implemented(node: FileNode) -> bool:
    transform, count = node.attribute("post_transform", "NONE"), len(_classes(node))
    if node.op_type == "LinearClassifier":  # runtimes differ on what a single row of coefficients means
        return transform in SQUASHING and len(node.attribute("intercepts", ())) == count > 1
    if node.op_type == "LinearRegressor":
        return bool(transform == "NONE")
    is_plain = transform == "NONE" and not node.attribute("prob_a") and not node.attribute("one_class")
    is_linear = node.attribute("kernel_type", "LINEAR") == "LINEAR" and bool(node.attribute("support_vectors"))
    return is_plain and is_linear and count == (2 if node.op_type == "SVMClassifier" else 0)


def _layer(node: FileNode) -> tuple[Array, Array | None]:
    """Return the weight as [inputs, outputs], and the bias."""
    coefficients = np.array(node.attribute("coefficients", ()), FLOAT64)
    if node.op_type.startswith("SVM"):  # under a linear kernel, the support vectors add up to one
        vectors = np.reshape(node.attribute("support_vectors"), (len(coefficients), -1))
        return (coefficients @ vectors)[:, None], np.reshape(node.attribute("rho"), 1)
    count, bias = len(_classes(node)) or node.attribute("targets", 1), node.attribute("intercepts")
    return coefficients.reshape(count, -1).T, np.reshape(bias, count) if bias else None


class _Spelling:
    """The standard nodes that replace one linear model's node."""

    def __init__(self, onnx_graph: OnnxGraph, node: FileNode, taken: set[str]) -> None:
        self._onnx_graph, self._node, self._taken = onnx_graph, node, taken
        self.nodes: list[NewNode] = []
        if node.op_type.endswith("Regressor"):
            self.nodes.append(NewNode("Identity", [self._scores(*_layer(node))], node.outputs[0]))
        else:
            self._classify(*_layer(node))

    def _name(self, leaf: str) -> str:
        return fresh_name(f"{self._node.name or self._node.op_type}.{leaf}", self._taken)

    def _add(self, op_type: str, inputs: Sequence[str], attributes: Mapping[str, Any] | None = None) -> str:
        self.nodes.append(NewNode(op_type, inputs, self._name(op_type), attributes=attributes))
        return self.nodes[-1].output

    def _constant(self, values: Array) -> str:
        self.nodes.append(NewNode("Constant", [], self._name("Constant"), values))
        return self.nodes[-1].output

    def _stored(self, leaf: str, values: Array) -> str:
        self._onnx_graph.add_initializer(name := self._name(leaf), np.ascontiguousarray(values))
        return name

    def _scores(self, weight: Array, bias: Array | None) -> str:
        x = self._add("Cast", self._node.inputs, {"to": FLOAT_CODE})
        y = self._add("MatMul", [x, self._stored("weight", weight.astype(FLOAT32))])
        if bias is None:  # the sum still makes a matrix of a single row
            return self._add("Add", [y, self._constant(np.zeros((1, 1), FLOAT32))])
        return self._add("Add", [y, self._stored("bias", bias.astype(FLOAT32)[None])])

    def _classify(self, weight: Array, bias: Array | None) -> None:
        assert bias is not None
        node, signs = self._node, None
        squashing = SQUASHING[node.attribute("post_transform", "NONE")]
        if len(bias) == 2 and np.array_equal(weight[:, 0], -weight[:, 1]) and bias[0] == -bias[1] and weight.any():
            # One score and its negative must stay so in training, or the probabilities would not add up to one.
            weight, bias = weight[:, 1:], bias[1:]
            signs, squashing = ((0, 1), "Softmax") if squashing == "Sigmoid" else ((-1, 1), squashing)
        ranked = scores = self._scores(weight, bias)
        if node.op_type == "SVMClassifier":  # a positive score votes for the first class, but is shown as the second's
            ranked, scores = self._times(scores, (1, -1)), self._times(scores, (-1, 1))
        elif signs:
            ranked = scores = self._times(scores, signs)
        label, shown = (*node.outputs, "")[:2]
        if shown:
            self.nodes.append(NewNode(squashing, [scores], shown))
        if label:
            best = self._add("ArgMax", [ranked], {"axis": 1, "keepdims": 0})
            self.nodes.append(NewNode("Gather", [self._stored("classes", _classes(node)), best], label))

    def _times(self, score: str, factors: tuple[int, int]) -> str:
        return self._add("Mul", [score, self._constant(np.array(factors, FLOAT32))])
