"""Sorts the weights into an optimizer's groups, and follows its hyperparameters as the user changes them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from benday.base.errors import InputError
from benday.training.optimizers.standard import LearningRate, Optimizer, Settings
from benday.training.step_spec import Group, StateKey


class Grouping:
    """An optimizer's parameter groups over a model's weights, with each group's settings and optimizer state."""

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Sequence[str],
        matching: Callable[[str], Collection[str]],
        outputs_axes: Mapping[str, int],
    ) -> None:
        """`matching` gives the weights that a key of the optimizer's `groups` picks.

        `outputs_axes` has the hidden matrices, if the optimizer treats those apart.
        """
        self._outputs_axes = outputs_axes
        self.optimizer, self._weights, self._matching = optimizer, weights, matching
        self.groups: tuple[Group, ...] = ()
        #: A tensor of optimizer state stays once it exists, so that zeroing the momentum for a while needs no compile.
        self.state_tensors: tuple[StateKey, ...] = ()
        self._patterns: list[str] | None = None
        self._members: dict[tuple[tuple[str, ...], int | None], list[str]] = {}  # by their patterns and outputs axis
        self.settings: list[Settings] = []  # of each group
        self.refresh()

    def refresh(self) -> None:
        """Pick up changes to the optimizer.

        `groups` changes only if the graph of an update does, and not just its numbers.
        """
        optimizer, before = self.optimizer, self.groups
        is_regrouped = self._patterns != list(optimizer.groups)
        if is_regrouped:
            self._regroup()
        settings: list[Settings] = [
            optimizer.settings(patterns) | ({} if axis is None else {"outputs_axis": axis})
            for patterns, axis in self._members
        ]
        if settings == self.settings and not is_regrouped:
            return
        kept = {group.weights: group.state_tensors for group in before}
        self.settings = settings
        self.groups = tuple(
            Group(
                names,
                optimizer.switches(own),
                tuple(dict.fromkeys((*kept.get(names, ()), *optimizer.state_tensors(own)))),
            )
            for names, own in zip(map(tuple, self._members.values()), settings, strict=True)
        )
        used = (
            (state_name, name) for group in self.groups for name in group.weights for state_name in group.state_tensors
        )
        self.state_tensors = tuple(dict.fromkeys((*self.state_tensors, *used)))

    def _regroup(self) -> None:
        patterns = list(self.optimizer.groups)
        matched = {pattern: set(self._matching(pattern)) for pattern in patterns}
        self._patterns, self._members, self.settings = patterns, {}, []
        for name in self._weights:
            own_patterns = tuple(pattern for pattern in patterns if name in matched[pattern])
            self._members.setdefault((own_patterns, self._outputs_axes.get(name)), []).append(name)

    def coefficients(self, step: int) -> list[tuple[float, ...]]:
        """Return a row of coefficients per group, for the update that follows `step` earlier ones."""
        rates: dict[int, float] = {}  # groups that share a schedule call it once
        rows = []
        for settings in self.settings:
            rate = settings["lr"]
            if id(rate) not in rates:
                rates[id(rate)] = learning_rate_at(rate, step)
            rows.append(self.optimizer.coefficients(settings, rates[id(rate)], step))
        return rows


def learning_rate_at(given: LearningRate, step: int) -> float:
    rate = given(step) if callable(given) else given
    try:
        if math.isfinite(rate) and rate >= 0:
            return float(rate)
    except TypeError:
        pass
    raise InputError(f"The schedule gave the learning rate {rate!r} at step {step}. It must be a number of 0 or more.")
