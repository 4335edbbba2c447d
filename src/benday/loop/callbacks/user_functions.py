"""The functions that a user passes to `finetune` as `callbacks`."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.loop.callbacks.callback import Callback, StepInfo
from benday.loop.run import Run

UserCallback = Callable[[dict[str, Any]], object]


class UserFunctions(Callback):
    """Calls each function with a dict of its own after each step. Any that returns `True` stops the run early."""

    def __init__(self, functions: Iterable[UserCallback]) -> None:
        given: object = functions
        self.functions = list(given) if isinstance(given, Iterable) else []
        if not isinstance(given, Iterable) or not all(map(callable, self.functions)):
            raise InputError(f"callbacks is {given!r:.100}. Give a list of functions that each take one dict.")

    def on_step(self, run: Run, step: StepInfo) -> None:
        for function in self.functions:
            report: dict[str, Any] = {"step": run.position, "loss": run.losses[-1], "lr": run.learning_rates.latest}
            report |= run.step_metrics
            if step.was_validated:
                report["validation"] = copy.deepcopy(run.history.latest)
            answer = function(report)
            # A logging function may return anything, such as the number of characters that it wrote.
            if isinstance(answer, bool | np.bool_) and answer:
                run.wants_early_stop = True
