"""ONNX's own loss ops."""

from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import require
from benday.ops.compose import cast, move_axis, total, where
from benday.ops.layers.losses import checked_labels, cross_entropy


def _scores(node: OnnxNode) -> Tensor:
    require(node.x.rank >= 2, "its scores need a batch axis and a class axis")
    scores = move_axis(node.x, 1, -1)
    require(scores.shape[:-1] == node.input(1).shape, "its labels do not fit its scores")
    return scores


def reduced(node: OnnxNode, terms: Tensor, weights: Tensor) -> Tensor:
    reduction = node.choice("reduction", "none", "sum", "mean")
    loss = terms if reduction == "none" else total(terms, keepdims=False)
    return cast(loss / total(weights, keepdims=False) if reduction == "mean" else loss, node.x.dtype)


@converts("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(node: OnnxNode) -> list[Tensor]:
    terms, weights = cross_entropy(_scores(node), node.input(1), node.optional(2), node.get("ignore_index"))
    return [reduced(node, terms, weights), node.x.apply("LogSoftmax", axis=1)]


@converts("NegativeLogLikelihoodLoss")
def negative_log_likelihood(node: OnnxNode) -> Tensor:
    scores, by_class = _scores(node), node.optional(2)
    labels, counts = checked_labels(node.input(1), scores.shape[-1], node.get("ignore_index"))
    terms = scores.apply("NegativeLogLikelihood", labels, log=True)
    require(not by_class or by_class.shape == scores.shape[-1:], "it needs one weight per class")
    weights = cast(by_class, terms.dtype).apply("Gather", labels, axis=0) if by_class else terms.like(1)
    return reduced(node, where(counts, terms, 0) * weights, where(counts, weights, 0))
