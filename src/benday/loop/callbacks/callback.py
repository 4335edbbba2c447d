"""The hooks of the training loop."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from benday.loop.run import Run


class StepInfo(NamedTuple):
    """What the loop knows of the step that it has just made, beside what the run records."""

    ended_epoch: int | None  # counted from 1, if the step was the last of an epoch or of the run
    was_validated: bool


class Callback:
    """The loop calls each hook on every rank, in the order of its callbacks. The hooks are listed in their order."""

    def on_start(self, run: Run) -> None:
        """Called once, after any resume."""

    def around(self, run: Run) -> AbstractContextManager[object]:
        """Return a context that encloses all later hooks and steps, and so sees their exceptions."""
        return nullcontext()

    def on_weights_checked(self, run: Run) -> None:
        """Called when the weights have been found finite, and scored if there is a validation set.

        That is at the end of each epoch, and more often in a long one. The task's corrections are in place.
        """

    def on_step(self, run: Run, step: StepInfo) -> None:
        """Called after each step and its validation. To end the run, set `run.wants_early_stop`."""

    def on_training_end(self, run: Run) -> None:
        """Called after the last step. `run.is_complete` is false if a signal has ended the run."""

    def on_finish(self, run: Run) -> None:
        """Called last, when the model of a complete run has been written."""
