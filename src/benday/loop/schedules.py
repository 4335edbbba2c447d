"""A job's learning rates: the schedule and the parameter groups of a task, and those that steps have used."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benday.base.arguments import positive_number
from benday.base.errors import InputError
from benday.tasks.jobs.preparing import Job, setup_of
from benday.tasks.task import Defaults
from benday.training.optimizers.groups import learning_rate_at
from benday.training.optimizers.standard import DefaultLearningRate, LearningRate, Optimizer

WARM_UP_SHARE = 0.1
LORA_LEARNING_RATE = 1e-3
#: A new head starts from nothing, so it gets this learning rate unless the rest is faster still.
HEAD_LEARNING_RATE = 1e-3


def linear_schedule(peak: float, steps: int) -> LearningRate:
    """Return a schedule that rises linearly to `peak`, and then falls linearly towards zero."""
    rising = max(round(WARM_UP_SHARE * steps), 1)
    return lambda step: peak * max(min((step + 1) / rising, (steps - step) / max(steps - rising, 1)), 0)


def given_learning_rate(lr: float | None, optimizer: Optimizer) -> LearningRate | None:
    """Return the learning rate or schedule that the user has chosen in either place, if any."""
    if isinstance(optimizer.lr, DefaultLearningRate):
        return lr
    if lr is not None and lr != optimizer.lr:
        raise InputError(f"The learning rate is given twice: lr is {lr}, and the optimizer has its own. Give one.")
    return optimizer.lr


def configure_optimizer(
    optimizer: Optimizer, job: Job, defaults: Defaults, given: LearningRate | None, steps: int
) -> None:
    """Give the optimizer a schedule, and groups for a new head and for what should not decay.

    A `given` number is the schedule's peak, and a `given` function is the whole schedule.
    """
    setup, groups = setup_of(job), dict[str, dict[str, Any]]()
    for name, array in job.model.parameters.items():
        if array.ndim != 2 and np.squeeze(array).ndim < 2:  # biases and the scales of norms
            groups[name] = {"weight_decay": 0}
    if callable(given):
        optimizer.lr, optimizer.groups = given, groups | optimizer.groups
        return
    if given is None:
        peak = max(defaults.learning_rate, LORA_LEARNING_RATE) if setup.has_adapters else defaults.learning_rate
    else:
        peak = given and positive_number("lr", given)
    head_peak = peak if setup.has_adapters else peak * defaults.head_factor
    if given is None:
        head_peak = max(head_peak, HEAD_LEARNING_RATE)
    if given is None or head_peak > peak:
        for name in setup.new_head:
            groups[name] = groups.get(name, {}) | {"lr": linear_schedule(head_peak, steps)}
    optimizer.lr, optimizer.groups = linear_schedule(peak, steps), groups | optimizer.groups


class _WatchedSchedule:
    """A schedule that remembers its latest answer."""

    def __init__(self, schedule: Callable[[int], float]) -> None:
        self.schedule = schedule
        self.latest: tuple[int, float] | None = None  # a step, and the learning rate at it

    def __call__(self, step: int) -> float:
        self.latest = step, learning_rate_at(self.schedule, step)
        return self.latest[1]


class LearningRates:
    """Watches an optimizer's schedules. A user's schedule may have state, so nothing else may call it for a step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._watched: dict[int, _WatchedSchedule] = {}  # by the id of the schedule, which groups may share
        optimizer.lr = self._watch(optimizer.lr)
        for group in optimizer.groups.values():
            if "lr" in group:
                group["lr"] = self._watch(group["lr"])

    def _watch(self, learning_rate: LearningRate) -> LearningRate:
        return (
            self._watched.setdefault(id(learning_rate), _WatchedSchedule(learning_rate))
            if callable(learning_rate)
            else learning_rate
        )

    @property
    def latest(self) -> float:
        """The optimizer's learning rate in the latest step or, if every weight has its group's, the first group's."""
        rates = [self._optimizer.lr, *(group["lr"] for group in self._optimizer.groups.values() if "lr" in group)]
        for learning_rate in rates:
            if not callable(learning_rate):
                return float(learning_rate)
            if isinstance(learning_rate, _WatchedSchedule) and learning_rate.latest:
                return learning_rate.latest[1]
        raise AssertionError("no step has been made")

    def sample(self) -> tuple[int, list[float | None]] | None:
        """Return the latest step and each schedule's learning rate at it, or None where no weight follows one."""
        answers = [watched.latest for watched in self._watched.values()]
        step = next((answer[0] for answer in answers if answer), None)
        return None if step is None else (step, [answer[1] if answer else None for answer in answers])

    def agrees_with(self, step: int, rates: list[float | None]) -> bool:
        """Return whether the schedules give the learning rates of another run's `sample`."""
        schedules = [watched.schedule for watched in self._watched.values()]
        if len(rates) != len(schedules):
            return False
        return all(
            learning_rate is None or learning_rate == learning_rate_at(schedule, step)
            for learning_rate, schedule in zip(rates, schedules, strict=True)
        )
