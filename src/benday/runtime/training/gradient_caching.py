"""Runs the first pass of gradient caching, which `training/losses/gradient_cache.py` describes."""

from dataclasses import replace

import numpy as np

from benday.ir.arrays import as_numbers
from benday.ir.types import Array
from benday.runtime.batches import Batch, check_present
from benday.runtime.engine import Engine
from benday.training.losses.gradient_cache import FEATURES, PLACES, WHOLE, FeatureObjective, WithCachedFeatures
from benday.training.step_spec import EntryPoint


class GradientCaching:
    """Turns a call whose loss compares rows into one that can be cut into micro-batches and shared among ranks."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._wrapped: dict[FeatureObjective, WithCachedFeatures] = {}  # one each, so that its compile is found again

    def _joins_ranks(self, entry_point: EntryPoint) -> bool:
        """An evaluation compares only each rank's own rows, since ranks may then have batches of their own."""
        return self._engine.replicas is not None and self._engine.step_spec.ranks > 1 and entry_point.has_gradients

    def is_needed(self, entry_point: EntryPoint) -> bool:
        step_spec = self._engine.step_spec
        is_split = step_spec.micro_batches > 1 or self._joins_ranks(entry_point)
        return entry_point.with_loss and isinstance(entry_point.loss or step_spec.loss, FeatureObjective) and is_split

    def applied(self, entry_point: EntryPoint, batch: Batch, runs: bool = True) -> tuple[EntryPoint, Batch]:
        """Return the second pass and its batch. Unless it `runs` the first pass, the features are zeros."""
        if not self.is_needed(entry_point):
            return entry_point, batch
        engine, loss = self._engine, entry_point.loss or self._engine.step_spec.loss
        assert isinstance(loss, FeatureObjective)
        check_present(batch, loss.arrays_read())
        purpose = "gradients" if entry_point.has_gradients else entry_point.purpose  # which leaves the dropout as it is
        first_pass = replace(entry_point, purpose=purpose, outputs=(), with_loss=False, yields_features=True)
        own = {name: as_numbers(name, batch[name]) for name in loss.arrays_of_loss}
        own[FEATURES] = engine.run(first_pass, batch)[FEATURES] if runs else self._zeros(first_pass, batch)

        of_ranks, rank = [own], 0
        if self._joins_ranks(entry_point):
            assert engine.replicas is not None
            rank = engine.step_spec.rank
            of_ranks = engine.replicas.agree(own) if runs else [own] * engine.step_spec.ranks
        first_row = sum(len(arrays[FEATURES]) for arrays in of_ranks[:rank])
        whole = {WHOLE + name: array for name, array in loss.joined(of_ranks).items()}
        whole[FEATURES] = np.concatenate([arrays[FEATURES] for arrays in of_ranks])
        whole[PLACES] = first_row + np.arange(len(own[FEATURES]))
        return replace(entry_point, loss=self._wrapped.setdefault(loss, WithCachedFeatures(loss))), {**batch, **whole}

    def _zeros(self, first_pass: EntryPoint, batch: Batch) -> Array:
        program = self._engine.compiler.compile(first_pass, self._engine.validator.arrays(first_pass, batch)).program
        return np.zeros(*program.graph.outputs[program.results.index(FEATURES)].type)
