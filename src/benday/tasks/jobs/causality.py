"""Checks that a language model cannot see the tokens that it is to predict."""

import math

import numpy as np

from benday.api.runner import trial_runner
from benday.base.errors import ModelError
from benday.base.options import option
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import IGNORED
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.training.step import RESULTS_BY_LABEL
from benday.tasks.validation.evaluator import Evaluator

TRIAL_TOKENS = 8


def require_causal(evaluator: Evaluator, model: Model, output: str, dataset: Dataset) -> None:
    """Refuse a model whose logits at the first position change with later tokens. It would learn to copy them."""
    if model.can_share_prefixes(is_training=False):  # only a causal model can
        return
    batch, ids_name = evaluator.largest_batch(dataset), TextInputs(model.inputs).ids
    if not _loss_changes(evaluator, batch, ids_name):
        return
    # In mixed precision, later tokens may change how earlier ones are rounded, since they share int16 scales.
    if evaluator.settings.precision == "float32" or _float32_logits_change(model, output, batch[ids_name]):
        raise ModelError(
            f"The model sees the tokens that it should predict, so it is not causal. Use {option('task', 'masked-lm')}."
        )


def _with_other_later_tokens(ids: Array) -> Array:
    """Map each id after a row's first to another.

    The mapping is one to one, so that the rows have as much in common as before and need no other compile.
    """
    changed, distinct = ids.copy(), np.union1d(ids, [0, 1])
    changed[:, 1:] = np.roll(distinct, 1)[np.searchsorted(distinct, ids[:, 1:])]
    return changed


def _loss_changes(evaluator: Evaluator, batch: dict[str, Array], ids_name: str) -> bool:
    """Return whether the loss at the first position depends on later tokens, in the trainer's own precision."""
    ids = batch[ids_name]
    labels = np.full(ids.shape, IGNORED)
    labels[:, 1:2] = ids[:, 1:2]

    def loss_of(fed: Array) -> float:
        # It asks for what validation asks for, and so shares that compile.
        return float(evaluator.evaluate(batch | {ids_name: fed, "labels": labels}, RESULTS_BY_LABEL)["loss"])

    first, second = loss_of(ids), loss_of(_with_other_later_tokens(ids))
    return math.isfinite(first) and not math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)


def _float32_logits_change(model: Model, output: str, batch_ids: Array) -> bool:
    """Return whether the first position's logits depend on later tokens, for a short row of the batch's ids."""
    text_inputs, runner = TextInputs(model.inputs), trial_runner(model, output)
    shape = Batching.choose(model.inputs, None, usual=1).size, text_inputs.fixed_length or TRIAL_TOKENS
    ids = np.resize(batch_ids, shape)

    def first_logits(fed: Array) -> Array:
        return runner.run(text_inputs.inputs(fed, np.ones(shape, bool), np.zeros_like(fed)))[output][:, 0]

    first, second = first_logits(ids), first_logits(_with_other_later_tokens(ids))
    return not np.allclose(first, second, rtol=1e-5, atol=1e-6)
