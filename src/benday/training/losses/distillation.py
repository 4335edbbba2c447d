"""The objectives of distillation. The teacher has run already, and a batch has its outputs as `TEACHER`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from benday.ir.types import Array
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.functional.losses import widen
from benday.nn.operations.losses import Divergence
from benday.nn.tensor import apply
from benday.training.losses.built_in import CrossEntropy, Loss
from benday.training.losses.gradient_cache import WHOLE, FeatureObjective
from benday.training.losses.objectives import LossSums, ModelInLoss, Objective, Tensors
from benday.training.losses.similarity import SimilarityLoss, at_unit_length

TEACHER, TEACHER_HEAD = "teacher", f"{WHOLE}the teacher's head"


class SoftTargets(Objective):
    """Hinton's distillation: the KL divergence from the teacher's softened classes, and perhaps the labels' loss.

    The divergence is multiplied by the square of the temperature, which keeps its gradient as large as the other's.
    """

    def __init__(self, logits: str, temperature: float, share_of_labels: float) -> None:
        self.logits, self.temperature, self.share_of_labels = logits, temperature, share_of_labels

    def tensors_read(self) -> list[str]:
        return [self.logits]

    def arrays_read(self) -> list[str]:
        return [TEACHER, "labels"] if self.share_of_labels else [TEACHER]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        logits = widen(model(batch, outputs=self.logits)).reshape(batch[TEACHER].shape)
        own, target = ((each / self.temperature).log_softmax(1) for each in (logits, batch[TEACHER]))
        total = F.kl_div(own, target, reduction="sum", log_target=True) * self.temperature**2
        if self.share_of_labels:
            of_labels = F.cross_entropy(logits, batch["labels"], reduction="sum")
            total = total * (1 - self.share_of_labels) + of_labels * self.share_of_labels
        return LossSums(total, len(logits), terms=len(logits))


class NextTokenDivergence(Objective):
    """The mean KL divergence from the teacher's next-token distribution, over the tokens that have labels.

    `TEACHER` has its features at each position, and `TEACHER_HEAD` its output head, so neither model's logits need
    exist whole. `teacher_digest` only ties a checkpoint to that teacher.
    """

    def __init__(self, logits: str, teacher_cap: float, teacher_digest: str) -> None:
        self.logits, self.teacher_cap, self.teacher_digest = logits, teacher_cap, teacher_digest

    def tensors_read(self) -> list[str]:
        return [self.logits]

    def arrays_read(self) -> list[str]:
        return ["labels", TEACHER, TEACHER_HEAD]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        logits, labels = CrossEntropy(self.logits, shift=True).rows(model(batch, outputs=self.logits), batch["labels"])
        features = batch[TEACHER].flatten(0, 1)
        tokens = F.arange(len(features)).reshape(labels.counts.shape)
        losses = apply(Divergence(self.teacher_cap), logits, tokens, labels.counts, features, batch[TEACHER_HEAD])
        return LossSums(losses.sum(), labels.counts.float().sum(), terms=int(losses.numel()))


def _distances(vectors: Tensor, targets: Tensor) -> Tensor:
    """Return the squared distance between each two vectors at unit length, which is 2 - 2 * their cosine."""
    return (at_unit_length(widen(vectors)) - at_unit_length(targets.float())).square().sum(1)


class MatchedVectors(Loss):
    """Each text's vector is to point where the teacher's does."""

    def __init__(self, vectors: str) -> None:
        super().__init__(vectors, TEACHER, "mean")

    def terms(self, predictions: Tensor, labels: Tensor | None) -> tuple[Tensor, None]:
        assert labels is not None
        return _distances(predictions, labels), None


class SimilarAndMatched(FeatureObjective):
    """The sum of a loss over groups of texts and of the mean of `MatchedVectors` over all those texts."""

    arrays_of_loss = ("labels", TEACHER)

    def __init__(self, similarity: SimilarityLoss) -> None:
        self.similarity, self.dimensions = similarity, similarity.dimensions

    def tensors_read(self) -> list[str]:
        return self.similarity.tensors_read()

    def features(self, model: ModelInLoss, batch: Tensors) -> Tensor:
        return self.similarity.features(model, batch)

    def of_features(self, features: Tensor, arrays: Tensors) -> LossSums:
        sums = self.similarity.of_features(features, arrays)
        return replace(sums, total=sums.total + _distances(features, arrays[TEACHER]).mean() * sums.count)

    def joined(self, of_ranks: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        return {TEACHER: np.concatenate([arrays[TEACHER] for arrays in of_ranks])} | self.similarity.joined(of_ranks)
