"""Checks that a language model cannot see the tokens that it is to predict."""

import math
from collections.abc import Mapping

import numpy as np

from benday.base.errors import ModelError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import IGNORED
from benday.ir.network import Signature
from benday.ir.types import Array
from benday.runtime.training.step import RESULTS_BY_LABEL
from benday.tasks.validation.evaluator import Evaluator


def require_causal(evaluator: Evaluator, inputs: Mapping[str, Signature], dataset: Dataset) -> None:
    """Refuse a model whose loss at the first position changes with later tokens. It would learn to copy them."""
    batch, ids_name = evaluator.largest_batch(dataset), TextInputs(inputs).ids
    ids = batch[ids_name]
    labels = np.full(ids.shape, IGNORED)
    labels[:, 1:2] = ids[:, 1:2]
    # Each id becomes another, one to one, so that the rows have as much in common as before and need no other compile.
    changed, distinct = ids.copy(), np.union1d(ids, [0, 1])
    changed[:, 1:] = np.roll(distinct, 1)[np.searchsorted(distinct, ids[:, 1:])]

    def loss_of(fed: Array) -> float:
        # It asks for what validation asks for, and so shares that compile.
        return float(evaluator.evaluate(batch | {ids_name: fed, "labels": labels}, RESULTS_BY_LABEL)["loss"])

    first, second = loss_of(ids), loss_of(changed)
    if math.isfinite(first) and not math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6):
        raise ModelError(
            f"The model sees the tokens that it should predict, so it is not causal. Use {option('task', 'masked-lm')}."
        )
