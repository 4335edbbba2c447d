"""Losses over the vectors of texts that come in groups. Each compares the rows of a batch with each other."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from benday.base.pairs import false_negatives, pair_codes
from benday.ir.types import Array, require
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import widen
from benday.training.losses.built_in import Loss
from benday.training.losses.gradient_cache import FeatureObjective
from benday.training.losses.objectives import LossSums, ModelInLoss, Tensors

#: It multiplies cosines before a softmax, as in sentence-transformers.
SCALE = 20
MASKED_LOGIT = -1e4


def at_unit_length(vectors: Tensor) -> Tensor:
    return vectors / (vectors.square().sum(1, keepdim=True) + 1e-24).sqrt()


class SimilarityLoss(Loss, FeatureObjective):
    """The base class of these losses.

    With `dimensions`, it is Matryoshka training: the sum of the losses of the whole vectors and of so many of their
    first features.
    """

    arrays_of_loss = ("labels",)
    dimensions: tuple[int, ...] = ()

    def __init__(self, vectors: str, dimensions: Sequence[int] = ()) -> None:
        super().__init__(vectors, "labels", "mean")
        if dimensions:
            self.dimensions = tuple(dimensions)

    @abstractmethod
    def compared(self, members: list[Tensor], labels: Tensor) -> Tensor:
        """Return the terms to sum. `members` has the first vector of each group, the second and so on."""

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        assert labels is not None
        require(predictions.ndim == 2 and not len(predictions) % len(labels), "it is not a vector for each text")
        size, terms = len(predictions) // len(labels), []
        for width in dict.fromkeys((int(predictions.shape[1]), *self.dimensions)):
            unit = at_unit_length(widen(predictions)[:, :width])
            terms.append(self.compared([unit[first::size] for first in range(size)], labels))
        return sum(terms[1:], terms[0]), None

    def features(self, model: ModelInLoss, batch: Tensors) -> Tensor:
        return widen(model(batch, outputs=self.tensor))

    def of_features(self, features: Tensor, arrays: Tensors) -> LossSums:
        terms, _ = self.terms(features, arrays["labels"])
        return LossSums(terms.sum(), int(terms.numel()), terms=int(terms.numel()))


class InBatchNegatives(SimilarityLoss):
    """Each anchor is to pick its positive among all positives and negatives of the batch.

    A row's labels are the numbers of its texts, and then a flag for each of those candidates. A flagged one is a false
    negative, and is masked.
    """

    takes_classes = True

    def compared(self, members: list[Tensor], labels: Tensor) -> Tensor:
        anchors, candidates = members[0], F.cat(members[1:])
        has_flags = labels.shape[1] > len(candidates)
        require(has_flags, "its labels have no flags for false negatives, which job.batches gives")
        is_false_negative = labels[:, -len(candidates) :] > 0
        logits = (anchors @ candidates.T * SCALE).masked_fill(is_false_negative, MASKED_LOGIT)
        return F.cross_entropy(logits, F.arange(len(anchors)), reduction="none")

    def joined(self, of_ranks: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """A candidate of another rank is masked if it is the anchor, or paired with that anywhere in the batch."""
        labels = [arrays["labels"] for arrays in of_ranks]
        if len(labels) == 1:
            return {"labels": labels[0]}
        size = (labels[0].shape[1] + len(labels[0])) // (len(labels[0]) + 1)  # of a group
        members = np.concatenate([own[:, :size] for own in labels])
        flags = false_negatives(members, np.unique(pair_codes(members[:, 0], members[:, 1])))
        by_place, first = flags.reshape(len(members), size - 1, len(members)), 0
        for own in labels:  # a rank's own flags know all of the data
            rows = slice(first, first := first + len(own))
            by_place[rows, :, rows] |= own[:, size:].reshape(len(own), size - 1, len(own)) > 0
        return {"labels": np.hstack([members, by_place.reshape(flags.shape)])}


class RankedCosines(SimilarityLoss):
    """CoSENT: a pair with a higher score is to have a higher cosine. The scores' scale does not matter."""

    def compared(self, members: list[Tensor], labels: Tensor) -> Tensor:
        first, second = members
        cosines, scores = (first * second).sum(1, keepdim=True) * SCALE, labels.reshape(-1, 1)
        powers = F.where(scores < scores.T, (cosines - cosines.T).exp(), 0)
        return (powers.sum() + 1).log()
