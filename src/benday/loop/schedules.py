"""A job's learning rates: the schedule and the parameter groups of a task, and those that steps have used."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from benday.base.arguments import positive_number
from benday.base.errors import InputError
from benday.base.options import option
from benday.tasks.jobs.preparing import Job, setup_of
from benday.tasks.task import Defaults
from benday.training.optimizers.groups import learning_rate_at
from benday.training.optimizers.muon import Muon
from benday.training.optimizers.standard import DefaultLearningRate, LearningRate, Optimizer

WARM_UP_SHARE = 0.1
#: Muon does best at so many times the learning rate that suits AdamW.
MUON_FACTOR = 3
#: A new head starts from nothing, so it gets this learning rate unless the rest is faster still.
HEAD_LEARNING_RATE = 1e-3
DECAYS = ("linear", "cosine", "constant")


@dataclass(frozen=True)
class Schedule:
    """A warmup and then a decay of the learning rate. None stands for what the user has left to the defaults.

    With a `warmup`, the learning rates are those of transformers' schedulers, which start at zero. The default warmup
    is a tenth of the steps and starts one step further on, so that a run of very few steps wastes none. A constant
    learning rate has no warmup by default.
    """

    decay: str | None = None
    warmup: float | None = None  # a number of steps or, below 1, a share of all steps

    def __post_init__(self) -> None:
        if self.decay is not None and self.decay not in DECAYS:
            raise InputError(f"{option('schedule')} is {self.decay!r}. Choose 'linear', 'cosine' or 'constant'.")
        warmup: Any = self.warmup
        is_number = isinstance(warmup, Real) and not isinstance(warmup, bool) and 0 <= float(warmup) < math.inf
        if warmup is not None and not (is_number and (warmup < 1 or warmup % 1 == 0)):
            raise InputError(
                f"{option('warmup')} is {warmup!r}. Give a whole number of steps, or a share of them such as 0.05."
            )

    @property
    def is_given(self) -> bool:
        return self.decay is not None or self.warmup is not None

    def warmup_steps(self, steps: int) -> int:
        """Return how many of a run's steps the warmup takes."""
        if self.warmup is None:
            return 0 if self.decay == "constant" else max(round(WARM_UP_SHARE * steps), 1)
        return math.ceil(self.warmup * steps if self.warmup < 1 else self.warmup)

    def learning_rate(self, peak: float, steps: int) -> LearningRate:
        """Return the function from the number of updates so far to the learning rate."""
        rising = self.warmup_steps(steps)
        head_start = 1 if self.warmup is None else 0
        falling = max(steps - rising, 1)

        def at_step(step: int) -> float:
            if step < rising:
                return peak * ((step + head_start) / rising)
            if self.decay == "constant":
                return peak
            share_left = max(steps - step, 0) / falling
            if self.decay == "cosine":
                return peak * (1 - math.cos(math.pi * share_left)) / 2
            return peak * share_left

        return at_step

    def describe(self, peak: float, steps: int) -> str:
        rising = self.warmup_steps(steps)
        warmup = f", after a warmup of {rising:,} step{'s' if rising > 1 else ''}" if rising else ""
        return f"{peak:g}, {'constant' if self.decay == 'constant' else f'with {self.decay} decay'}{warmup}"


class ScheduleRecord(NamedTuple):
    """What a run keeps of its learning rate schedule."""

    summary: str = ""  # for the user
    identity: str | None = None  # for a training checkpoint to compare. A run with the default schedule has none


def given_learning_rate(lr: float | None, optimizer: Optimizer) -> LearningRate | None:
    """Return the learning rate or schedule that the user has chosen in either place, if any."""
    if isinstance(optimizer.lr, DefaultLearningRate):
        return lr
    if lr is not None and lr != optimizer.lr:
        raise InputError(f"The learning rate is given twice: lr is {lr}, and the optimizer has its own. Give one.")
    return optimizer.lr


def configure_optimizer(
    optimizer: Optimizer, job: Job, defaults: Defaults | None, given: LearningRate | None, chosen: Schedule, steps: int
) -> ScheduleRecord:
    """Give the optimizer its schedule and, for a task, groups for a new head and for what should not decay.

    A `given` number is the schedule's peak, and a `given` function is the whole schedule. A job with no task has no
    `defaults`, and a constant learning rate unless the user has `chosen` a schedule.
    """
    groups = _groups_without_decay(job) if defaults else {}
    if callable(given):
        if chosen.is_given:
            raise InputError(
                "The learning rate is a function, which is a whole schedule. Drop `schedule` and `warmup`."
            )
        optimizer.lr, optimizer.groups = given, groups | optimizer.groups
        return ScheduleRecord("A function of the step")

    usual = Schedule("linear" if defaults else "constant")
    schedule = Schedule(chosen.decay or usual.decay, chosen.warmup)
    job.notes += _check_warmup(schedule, steps)
    if defaults:
        if isinstance(optimizer, Muon):
            defaults = replace(defaults, learning_rate=MUON_FACTOR * defaults.learning_rate)
        peak, head_peak = _peak_learning_rates(job, defaults, given)
        if head_peak is not None:
            for name in setup_of(job).new_head:
                groups[name] = groups.get(name, {}) | {"lr": schedule.learning_rate(head_peak, steps)}
    else:
        optimizer.lr = optimizer.lr if given is None else given
        peak = float(optimizer.lr)  # type: ignore[arg-type]
    if defaults or schedule != usual:
        optimizer.lr = schedule.learning_rate(peak, steps)

    identity = None
    if schedule != usual:
        group_peaks = _schedule_groups(optimizer, schedule, steps)
        identity = f"{schedule.decay}, warmup {None if chosen.warmup is None else float(chosen.warmup)}, {group_peaks}"
    optimizer.groups = groups | optimizer.groups
    return ScheduleRecord(schedule.describe(peak, steps), identity)


def _groups_without_decay(job: Job) -> dict[str, dict[str, Any]]:
    """Return an optimizer's groups that spare biases and the scales of norms from weight decay."""
    vectors = (name for name, array in job.model.parameters.items() if array.ndim != 2 and np.squeeze(array).ndim < 2)
    return {name: {"weight_decay": 0} for name in vectors}


def _peak_learning_rates(job: Job, defaults: Defaults, given: float | None) -> tuple[float, float | None]:
    """Return a task's peak learning rate, and that of a new head if it has one of its own."""
    has_adapters = setup_of(job).has_adapters
    head_factor = 1 if has_adapters else defaults.head_factor
    if given is None:
        peak = max(defaults.learning_rate, defaults.lora_learning_rate) if has_adapters else defaults.learning_rate
        return peak, max(peak * head_factor, HEAD_LEARNING_RATE)
    peak = given and positive_number("lr", given)
    return peak, peak * head_factor if peak * head_factor > peak else None


def _schedule_groups(optimizer: Optimizer, schedule: Schedule, steps: int) -> dict[str, float]:
    """Make each number that a user's group has as its learning rate the peak of the schedule, and return those."""
    peaks = {pattern: group["lr"] for pattern, group in optimizer.groups.items() if isinstance(group.get("lr"), float)}
    for pattern, peak in peaks.items():
        optimizer.groups[pattern]["lr"] = schedule.learning_rate(peak, steps)
    return peaks


def _check_warmup(schedule: Schedule, steps: int) -> list[str]:
    """Refuse a warmup with which nothing would train, and return a note if it outlasts the run."""
    if schedule.warmup is None or (rising := schedule.warmup_steps(steps)) < steps:
        return []
    if steps == 1:
        raise InputError(f"A warmup starts at zero, so a run of one step would learn nothing. Drop {option('warmup')}.")
    return [
        f"The warmup takes {rising:,} steps and the run only {steps:,}, so the learning rate never reaches its peak."
    ]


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
