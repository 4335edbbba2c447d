"""Gradient caching: a loss that compares rows sees the whole batch, though each pass has only a part of it.

A first pass, with the same dropout and no gradients, finds every row's features, such as its embedding. The second pass
of a part then computes the whole batch's loss, with the gradient flowing only into its own rows.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from benday.ir.types import Array
from benday.nn import Tensor
from benday.nn import functional as F
from benday.training.losses.objectives import LossSums, ModelInLoss, Objective, Tensors

#: Arrays whose names start like this are about the whole batch, and are not cut into micro-batches.
WHOLE = "whole batch:"
FEATURES = f"{WHOLE}features"
#: For each of the model's rows: which of the whole batch's it is.
PLACES = "place in the whole batch"


class FeatureObjective(Objective):
    """A loss that compares rows, but only by a few numbers of each."""

    couples_rows = True
    #: The batch's arrays that `features` reads beside the model's inputs, and those that `of_features` reads.
    arrays_of_features: tuple[str, ...] = ()
    arrays_of_loss: tuple[str, ...] = ()

    def arrays_read(self) -> list[str]:
        return [*self.arrays_of_features, *self.arrays_of_loss]

    @abstractmethod
    def features(self, model: ModelInLoss, batch: Tensors) -> Tensor:
        """Return [rows, features]. A row's must not depend on any other row."""

    @abstractmethod
    def of_features(self, features: Tensor, arrays: Tensors) -> LossSums:
        """Return the loss of a whole batch."""

    def joined(self, of_ranks: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """Return the `arrays_of_loss` of all ranks' rows, one rank after the other."""
        return {name: np.concatenate([arrays[name] for arrays in of_ranks]) for name in self.arrays_of_loss}

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        return self.of_features(self.features(model, batch), batch)


class WithCachedFeatures(Objective):
    """A part's share of that loss, given the whole batch's `FEATURES` and arrays."""

    def __init__(self, loss: FeatureObjective) -> None:
        self.loss = loss

    def tensors_read(self) -> list[str] | None:
        return self.loss.tensors_read()

    def arrays_read(self) -> list[str]:
        return [*self.loss.arrays_of_features, PLACES, FEATURES, *(WHOLE + name for name in self.loss.arrays_of_loss)]

    def __call__(self, model: ModelInLoss, batch: Tensors) -> LossSums:
        own, cached = self.loss.features(model, batch), batch[FEATURES]
        is_own = (F.arange(len(cached)).unsqueeze(1) == batch[PLACES]).to(own)
        features = cached + is_own @ (own - own.detach())  # the same values, with a gradient for its own rows
        whole = self.loss.of_features(features, {name: batch[WHOLE + name] for name in self.loss.arrays_of_loss})
        share, value = len(own) / len(cached), whole.total.detach()
        return LossSums(
            value * share + (whole.total - value),
            whole.count * share,
            {name: total * share for name, total in whole.metrics.items()},
            terms=(whole.terms or 1) * share,
        )


def can_be_split(loss: Objective | str) -> bool:
    """Return whether micro-batches and ranks leave the loss as it is."""
    return isinstance(loss, str | FeatureObjective) or not loss.couples_rows
