"""What a terminal, a notebook or a log file shows while a run trains."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

from benday.api.trainer import parts_of
from benday.base.progress import Activity, format_duration, shown
from benday.base.sizes import ceil_divide, format_bytes
from benday.loop.callbacks.callback import Callback, StepInfo
from benday.loop.run import Run
from benday.tasks.jobs.example import MARGIN, example_lines
from benday.tasks.metrics.describing import describe_metrics
from benday.tasks.validation.scoring import validation_outputs

MOST_NAMES_SHOWN = 2
LOSSES_AVERAGED = 20
SAMPLES_SHOWN, LONGEST_SAMPLE = 10, 400  # in a run, and in characters


class ShowProgress(Callback):
    """Introduces the run, and then shows a progress bar and a line for each epoch and validation."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def on_start(self, run: Run) -> None:
        for line in _introduction(run):
            self._say(line)

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        with ExitStack() as self._showing:
            self._bar = _TrainingBar(run)
            self._showing.enter_context(shown(self._bar))
            yield

    def on_step(self, run: Run, step: StepInfo) -> None:
        self._bar.completed, self._bar.learning_rate = run.position, run.learning_rates.latest
        metrics = run.history.latest
        if run.sample and (run.position - 1) % ceil_divide(run.total_steps, SAMPLES_SHOWN) == 0:
            self._say(f"Step {run.position:,}: {describe_metrics(run.step_metrics)}. The best answer to one prompt:")
            for name, value in run.sample.items():
                self._say(f"{MARGIN}{name}: {value!r:.{LONGEST_SAMPLE}}")
        if step.ended_epoch and _deserves_line(run, step.ended_epoch):
            validation = f"; validation {describe_metrics(metrics)}" if metrics else ""
            self._say(f"Epoch {step.ended_epoch}: loss {run.recent_loss:.4f}{validation}")
        elif not step.ended_epoch and step.was_validated and metrics:
            self._say(f"Step {run.position:,}: validation {describe_metrics(metrics)}")

    def on_training_end(self, run: Run) -> None:
        self._showing.close()


class _TrainingBar(Activity):
    """The steps that are done, with the recent loss, the learning rate, the speed and the time left."""

    def __init__(self, run: Run) -> None:
        super().__init__("Training", run.total_steps)
        self.completed = run.position
        self.learning_rate: float | None = None  # until this process has made a step
        self._run = run

    def status(self) -> list[str]:
        run = self._run
        steps = f"{self.completed:,}/{run.total_steps:,}"
        speed, seconds_left = run.pace.speed(), run.seconds_left(self.completed)
        if self.learning_rate is None or speed is None or seconds_left is None:
            return [steps]
        return [
            steps,
            f"loss {fmean(run.losses[-LOSSES_AVERAGED:]):#.4g}",
            f"lr {self.learning_rate:.1e}",
            f"{_format_speed(speed)} {'tok' if run.pace.unit == 'tokens' else run.pace.unit}/s",
            f"{format_duration(seconds_left)} left",
        ]


def _format_speed(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 10 else f"{speed:.2f}"


def _introduction(run: Run) -> Iterator[str]:
    """Yield lines that show one row, and say what will train, on what, for how long, and in how much memory."""
    training, batching, names = run.training, run.batching, run.trainer.trainable
    yield from example_lines(training, run.task.task_config)
    types = parts_of(run.trainer).step.engine.step_spec.weights
    values = sum(math.prod(types[name].shape) for name in names)
    examples = f", among them {', '.join(names[-MOST_NAMES_SHOWN:])}" if names else ""
    yield f"{values:,} values in {len(names):,} tensors will train{examples}."
    yield from training.describe(batching.size)
    validation = f" ({len(run.validation):,} more are held out)" if run.validation else ""
    memory = format_bytes(_bytes_needed(run))
    yield f"Training on {len(training):,} rows{validation} for {run.total_steps:,} steps, in {memory}."
    if batching.drops and any(len(dataset) % batching.size for dataset in (training, run.validation) if dataset):
        yield f"note: the model takes only batches of {batching.size}, so each pass leaves out the rows left over."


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
    of_step = step.bytes_needed(run.task.stand_in_batch(run.training, rows))
    if not run.validation or run.task.samples_its_batches:
        return of_step
    batch = run.evaluator.largest_batch(run.validation)
    return max(
        of_step, step.bytes_needed(batch, validation_outputs(run.evaluator.loss, run.task), run.evaluator.other_loss)
    )
