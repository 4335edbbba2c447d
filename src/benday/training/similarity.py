"""Losses over the vectors of texts that come in groups. Each compares the rows of a batch with each other."""

from benday.ir.graph import Tensor
from benday.ir.types import require
from benday.ops.compose import concat, iota, reshape, take, total, transpose, where, widen
from benday.ops.losses import cross_entropy
from benday.training.losses import Loss

#: It multiplies cosines before a softmax, as in sentence-transformers.
SCALE = 20
HIDDEN = -1e4


def _members(vectors: Tensor, groups: int) -> list[Tensor]:
    """The first of each group, the second and so on, at unit length."""
    require(vectors.rank == 2 and not vectors.shape[0] % groups, "it is not a vector for each text")
    x, size = widen(vectors), vectors.shape[0] // groups
    unit = x / (total(x * x, [1]) + 1e-24).apply("Sqrt")
    return [take(unit, {0: range(first, groups * size, size)}) for first in range(size)]


class InBatchNegatives(Loss):
    """Each anchor is to pick its positive among all positives and negatives of the batch.

    A row's labels end in a flag for each of those candidates. A flagged one is a false negative, and is masked.
    """

    takes_classes = True

    def __init__(self, vectors: str) -> None:
        super().__init__(vectors, "labels", "mean")

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert labels is not None
        rows, width = labels.shape
        anchors, *others = _members(predictions, rows)
        logits = anchors.apply("MatMul", transpose(concat(others, 0), [1, 0])) * SCALE
        require(width > logits.shape[1], "its labels have no flags for false negatives, which job.batches gives")
        is_false = take(labels, {1: range(width - logits.shape[1], width)}).apply("Greater", 0)
        scores = where(is_false, HIDDEN, logits)
        return cross_entropy(scores, iota(scores.graph, (rows,)), None, None, 0.0)


class RankedCosines(Loss):
    """CoSENT: a pair with a higher score is to have a higher cosine. The scores' scale does not matter."""

    def __init__(self, vectors: str) -> None:
        super().__init__(vectors, "labels", "mean")

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
        assert labels is not None
        first, second = _members(predictions, labels.size)
        cosines, scores = total(first * second, [1]) * SCALE, reshape(labels, (labels.size, 1))
        is_lower = scores.apply("Less", transpose(scores, [1, 0]))
        powers = where(is_lower, (cosines - transpose(cosines, [1, 0])).apply("Exp"), 0)
        return (total(powers) + 1).apply("Log"), None
