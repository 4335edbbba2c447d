"""Sorts the weights into an optimizer's groups, and follows its hyperparameters as the user changes them."""

import math

from benday.errors import InputError
from benday.onnx_io.roles import select
from benday.training.recipe import Group, Recipe


class Grouping:
    def __init__(self, recipe: Recipe, weights: list[str]) -> None:
        assert recipe.optimizer is not None
        self.recipe, self.optimizer, self.weights = recipe, recipe.optimizer, weights
        self._patterns: list[str] | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Bring the recipe up to date. Returns whether the graph of an update has changed, and not only its numbers."""
        recipe, optimizer = self.recipe, self.optimizer
        changed = self._patterns != list(optimizer.groups)
        if changed:
            self._regroup()
        for group in recipe.groups:
            settings = optimizer.settings(group.patterns)
            if settings == group.settings:
                continue
            # A slot stays once it exists, so that setting the momentum to zero and back needs no compile.
            added = [slot for slot in optimizer.slots(settings) if slot not in group.slots]
            changed |= bool(added) or optimizer.switches(settings) != optimizer.switches(group.settings)
            group.settings = settings
            if added:
                group.slots += tuple(added)
                recipe.state |= {(slot, name): recipe.slot_type(name) for name in group.weights for slot in added}
        return changed

    def _regroup(self) -> None:
        document, patterns = self.recipe.document, list(self.optimizer.groups)
        matched = {each: set(select(document, [each], "groups", self.recipe.weights)) for each in patterns}
        members: dict[tuple[str, ...], list[str]] = {}
        for name in self.weights:
            members.setdefault(tuple(each for each in patterns if name in matched[each]), []).append(name)
        self.recipe.groups = [Group(own, names, {}, ()) for own, names in members.items()]
        self._patterns = patterns

    def coefficients(self, step: int) -> list[tuple[float, ...]]:
        """A row per group, for the update that follows `step` earlier ones."""
        rates: dict[int, float] = {}  # groups that share a schedule call it once
        rows = []
        for group in self.recipe.groups:
            rate = group.settings["lr"]
            if id(rate) not in rates:
                rates[id(rate)] = _scheduled(rate(step), step) if callable(rate) else rate
            rows.append(self.optimizer.coefficients(group.settings, rates[id(rate)], step))
        return rows


def _scheduled(rate: float, step: int) -> float:
    try:
        if math.isfinite(rate) and rate >= 0:
            return float(rate)
    except TypeError:
        pass
    raise InputError(f"The schedule gave the learning rate {rate!r} at step {step}. It must be a number of 0 or more.")
