"""The log-probability that a model gives each answer of a set of pairs, and that of the reference model."""

import hashlib

import numpy as np

from benday.api.trainer import parts_of
from benday.base.progress import activity
from benday.data.caching import token_cache
from benday.data.collation.answers import AnswerPairs
from benday.data.collation.groups import MEMBERS
from benday.ir.types import FLOAT64, Array
from benday.runtime.compiling.compile_cache import source_digest
from benday.runtime.training.step import RESULTS_BY_LABEL
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.preferences import REFERENCE
from benday.training.step_spec import LABEL_LOSSES


def log_probabilities(evaluator: Evaluator, dataset: AnswerPairs, title: str = "Scoring") -> Array:
    """Return [rows, 2], for the present weights. The ranks share the work."""
    batches, own = dataset.batches(evaluator.batching.size), []
    with activity(title, len(batches)) as bar:
        for rows in batches:
            # Filled up as in training, a short batch needs no compile of its own.
            fed = evaluator.ranks.shard(evaluator.filled(evaluator.batching.filled(rows, dataset)))
            losses = evaluator.evaluate(dataset.batch(fed), RESULTS_BY_LABEL)[LABEL_LOSSES]
            own.append((fed, -losses.sum(1, FLOAT64).reshape(-1, 2)))
            bar.advance()
    found = np.empty((len(dataset), 2))
    for rows, values in (result for of_rank in evaluator.ranks.all_gather(own) for result in of_rank):
        found[rows] = values
    return found


def log_ratios(evaluator: Evaluator, dataset: AnswerPairs) -> Array:
    """Return [rows, 2]: by how much each log-probability exceeds the reference model's."""
    return np.asarray(log_probabilities(evaluator, dataset) - dataset.texts.arrays[REFERENCE][dataset.arrays[MEMBERS]])


def score_reference(evaluator: Evaluator, dataset: AnswerPairs) -> None:
    """Fill in the dataset's `REFERENCE` from the trainer's present weights, which must be those that a run starts with.

    The cache keeps the result for a resume, and for another run with the same model and data.
    """
    trainer, settings, ranks = evaluator.trainer, evaluator.settings, evaluator.ranks
    state = parts_of(trainer).state
    model = trainer.fingerprint()["weights"], state.frozen_digest, state.identity
    arithmetic = source_digest(), settings.precision, settings.device, evaluator.batching.size, ranks.size
    described = dataset.digest(), model, arithmetic
    key = ranks.broadcast(hashlib.sha256(ascii(described).encode()).hexdigest()[:32])
    scores = ranks.broadcast(token_cache.load(key) if ranks.is_leader else None)
    if scores is None:
        scores = log_probabilities(evaluator, dataset, "Scoring the reference model")
        if ranks.is_leader:
            token_cache.store(key, scores)
    dataset.texts.arrays[REFERENCE][dataset.arrays[MEMBERS]] = scores
