"""Checks that a language model cannot see the tokens that it is to predict."""

import math
from collections.abc import Mapping

import numpy as np

from benday.api.learner import Learner
from benday.base.errors import ModelError
from benday.data.batching import Batching
from benday.data.dataset import Dataset
from benday.data.feeding import Feeder
from benday.data.texts import IGNORED
from benday.ir.network import Signature
from benday.tasks.validation import largest_batch
from benday.training.recipe import Request


def require_causal(learner: Learner, inputs: Mapping[str, Signature], dataset: Dataset, batching: Batching) -> None:
    """Refuse a model whose loss at the first position changes with later tokens. It would learn to copy them."""
    batch, ids_name = largest_batch(learner, dataset, batching), Feeder(inputs).ids
    ids = batch[ids_name]
    labels = np.full(ids.shape, IGNORED)
    labels[:, 1:2] = ids[:, 1:2]
    changed = ids.copy()
    changed[:, 1:] = changed[:, 1:] == 0
    request = Request("evaluate", (), with_loss=True, scores_labels=True)  # as in validation, to share its compile
    first, second = (
        float(learner.validate(request, batch | {ids_name: fed, "labels": labels})["loss"]) for fed in (ids, changed)
    )
    if math.isfinite(first) and not math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6):
        raise ModelError("The model sees the tokens that it should predict, so it is not causal. Use --task masked-lm.")
