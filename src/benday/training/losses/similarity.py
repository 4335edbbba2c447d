"""Losses over the vectors of texts that come in groups. Each compares the rows of a batch with each other."""

from benday.ir.types import require
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import widen
from benday.training.losses.built_in import Loss

#: It multiplies cosines before a softmax, as in sentence-transformers.
SCALE = 20
MASKED_LOGIT = -1e4


def _members(vectors: Tensor, groups: int) -> list[Tensor]:
    """Return the first vector of each group, the second and so on, at unit length."""
    require(vectors.ndim == 2 and not len(vectors) % groups, "it is not a vector for each text")
    x, size = widen(vectors), len(vectors) // groups
    unit = x / (x.square().sum(1, keepdim=True) + 1e-24).sqrt()
    return [unit[first::size] for first in range(size)]


class InBatchNegatives(Loss):
    """Each anchor is to pick its positive among all positives and negatives of the batch.

    A row's labels end in a flag for each of those candidates. A flagged one is a false negative, and is masked.
    """

    takes_classes = couples_rows = True

    def __init__(self, vectors: str) -> None:
        super().__init__(vectors, "labels", "mean")

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        assert labels is not None
        anchors, *others = _members(predictions, len(labels))
        candidates = F.cat(others)
        has_flags = labels.shape[1] > len(candidates)
        require(has_flags, "its labels have no flags for false negatives, which job.batches gives")
        is_false_negative = labels[:, -len(candidates) :] > 0
        logits = (anchors @ candidates.T * SCALE).masked_fill(is_false_negative, MASKED_LOGIT)
        return F.cross_entropy(logits, F.arange(len(anchors)), reduction="none"), None


class RankedCosines(Loss):
    """CoSENT: a pair with a higher score is to have a higher cosine. The scores' scale does not matter."""

    couples_rows = True

    def __init__(self, vectors: str) -> None:
        super().__init__(vectors, "labels", "mean")

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        assert labels is not None
        first, second = _members(predictions, int(labels.numel()))
        cosines, scores = (first * second).sum(1, keepdim=True) * SCALE, labels.reshape(-1, 1)
        powers = F.where(scores < scores.T, (cosines - cosines.T).exp(), 0)
        return (powers.sum() + 1).log(), None
