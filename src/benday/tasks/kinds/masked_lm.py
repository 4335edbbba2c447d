"""Tokens that are hidden in the text."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import IGNORED, TOKENS, Labeller
from benday.data.processors.text import TextSettings
from benday.ir.types import Array
from benday.tasks.kinds.language import LanguageData, LanguageTask
from benday.tasks.task import Defaults

#: Of the tokens, BERT scores this share. Of those it hides most, and swaps some for random ones.
SCORED, HIDDEN, SWAPPED = 0.15, 0.8, 0.1


def _mask_token(settings: TextSettings) -> int:
    if (token := settings.special("mask")) is None:
        raise InputError(
            f"The tokenizer has no mask token, which masked-lm needs. Use {option('task', 'lm')} for such a model."
        )
    return token


@dataclass
class _Hiding(Labeller):
    """Masks random tokens as BERT does, and makes them the labels."""

    settings: TextSettings
    mask_token: int

    def label(self, ids: Array, mask: Array, rows: Array) -> tuple[Array, Array]:
        """Return the masked ids and their labels.

        A row's mask depends on the row and the epoch, and not on its batch, its padding or its rank.
        """
        shown, labels = ids.copy(), np.full_like(ids, IGNORED)
        is_word = mask & ~np.isin(ids, self.settings.special_ids)
        for row, seed in enumerate(rows):
            random, places = np.random.default_rng(seed), np.flatnonzero(is_word[row])
            draws = random.random(len(places))
            scored = places[(draws < SCORED) | (draws == draws.min(initial=1))]  # at least one
            fates, others = random.random(len(scored)), random.integers(self.settings.vocabulary_size, size=len(scored))
            labels[row, scored] = ids[row, scored]
            unhidden = np.where(fates < HIDDEN + SWAPPED, others, ids[row, scored])
            shown[row, scored] = np.where(fates < HIDDEN, self.mask_token, unhidden)
        return shown, labels


class MaskedData(LanguageData):
    """Texts for a masked language model, with other tokens masked in each epoch."""

    def labeller(self, settings: Callable[[], TextSettings]) -> Labeller:
        chosen = settings()
        return _Hiding(chosen, _mask_token(chosen))

    def fault_of(self, labels: Array, ids: Array) -> str | None:
        return "equal the ids, so nothing is hidden" if np.all((labels == ids) | (labels == IGNORED)) else None


class MaskedTokens(LanguageTask):
    """The task `masked-lm`: masked language modelling, which predicts hidden tokens."""

    name = "masked-lm"
    head_kind = "masked-lm"
    data_class = MaskedData

    def defaults(self, training: Dataset) -> Defaults:
        """Return defaults with more steps than `lm` has, since a step scores few of its tokens."""
        return Defaults(4, 5e-5, 250, 5)

    def places_to_predict(self, dataset: Dataset, settings: TextSettings) -> list[int]:
        """Return the position of each row's first mask token."""
        mask, places = _mask_token(settings), []
        for row, ids in enumerate(dataset.arrays[TOKENS]):
            if not (masks := np.flatnonzero(ids == mask)).size:
                raise InputError(
                    f"Text {row + 1} of {dataset.name} has no {settings.spelled(mask)} to fill in. Add one."
                )
            places.append(int(masks[0]))
        return places
