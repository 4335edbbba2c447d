"""What the terminal shows while a run trains."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from benday.api.trainer import parts_of
from benday.base.console import say
from benday.base.progress import activity
from benday.base.sizes import format_bytes
from benday.loop.callbacks.callback import Callback, StepInfo
from benday.loop.run import Run
from benday.tasks.metrics.describing import describe_metrics
from benday.tasks.validation.scoring import validation_outputs

MOST_NAMES_SHOWN = 2


class TerminalProgress(Callback):
    """Introduces the run, and then shows a progress bar and a line for each epoch and validation."""

    def on_start(self, run: Run) -> None:
        training, batching, names = run.training, run.batching, run.trainer.trainable
        total_bytes = _bytes_needed(run)
        types = parts_of(run.trainer).step.engine.step_spec.weights
        values = sum(math.prod(types[name].shape) for name in names)
        examples = f", among them {', '.join(names[-MOST_NAMES_SHOWN:])}" if names else ""
        say(f"{values:,} values in {len(names):,} tensors will train{examples}.")
        for line in training.describe(batching.size):
            say(line)
        validation = f" ({len(run.validation):,} more are held out)" if run.validation else ""
        say(
            f"Training on {len(training):,} rows{validation} for {run.total_steps:,} steps, in "
            f"{format_bytes(total_bytes)}."
        )
        if batching.drops and any(len(dataset) % batching.size for dataset in (training, run.validation) if dataset):
            say(f"note: the model takes only batches of {batching.size}, so each pass leaves out the rows left over.")

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        with ExitStack() as self._showing:
            self._bar = self._showing.enter_context(activity("Training", run.total_steps))
            yield

    def on_step(self, run: Run, step: StepInfo) -> None:
        metrics = run.history.latest
        self._bar.completed = run.position
        if step.ended_epoch and _deserves_line(run, step.ended_epoch):
            validation = f"; validation {describe_metrics(metrics)}" if metrics else ""
            say(f"Epoch {step.ended_epoch}: loss {run.recent_loss:.4f}{validation}")
        elif not step.ended_epoch and step.was_validated and metrics:
            say(f"Step {run.position:,}: validation {describe_metrics(metrics)}")

    def on_training_end(self, run: Run) -> None:
        self._showing.close()


def _deserves_line(run: Run, epoch: int) -> bool:
    """Return whether to print a line for this epoch.

    Of very many short epochs, which are a task's default for little data, only about ten get one.
    """
    stride = max(run.total_steps // run.steps_per_epoch // 10, 1)
    return not run.task.name or epoch % stride == 0 or run.position == run.total_steps


def _bytes_needed(run: Run) -> int:
    """Compile the largest batch of training and of validation, and return the larger need for memory."""
    step, batching = parts_of(run.trainer).step, run.batching
    rows = run.ranks.shard(batching.filled(run.training.batches(batching.size)[0], run.training))
    of_step = step.bytes_needed(run.training.batch(rows))
    if not run.validation:
        return of_step
    batch = run.evaluator.largest_batch(run.validation)
    return max(
        of_step, step.bytes_needed(batch, validation_outputs(run.evaluator.loss, run.task), run.evaluator.other_loss)
    )
