"""A run of training as the terminal sees it: progress, checkpoints, signals and the result."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from benday.base.platforms import WARNING_SIGNALS
from benday.base.sizes import format_bytes
from benday.cli.results import describe_metrics, detail_lines
from benday.cli.terminal import notices, print_json, print_text, progress_bar, say
from benday.loop.callbacks.autosave import open_checkpoint
from benday.loop.callbacks.checkpointing import Progress
from benday.loop.callbacks.emergency_save import SIGNALLED, conclude, keeping_work, noting_signals
from benday.loop.run import Fit

SECONDS_BETWEEN_LOG_LINES = 30
MOST_NAMES_SHOWN = 2
CHOICES = {"step": "the step whose weights are kept", "bias": "the classifier's bias"}


def run_fit(fit: Fit, output: Path, as_json: bool, checkpoint: Path | bool | None = False) -> None:
    """Train under a progress bar, export, and print the result. `checkpoint` is as for `finetune`."""
    progress = open_checkpoint(fit, output, checkpoint, say)
    fit.check_data()
    _introduce(fit)
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as a script's background jobs start
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Only here, since in a user's program native code may have handlers for these that Python cannot see.
    with noting_signals(fit, *WARNING_SIGNALS):
        with _telling_notes(), keeping_work(fit, output):
            _run_with_progress(fit, progress)
            result = conclude(fit, output, progress)
            if fit.stopped_by:
                can_resume = progress and progress.path.exists()
                advice = f" Run the same command to resume from {progress.path}." if progress and can_resume else ""
                say(f"Interrupted after batch {fit.position:,}.{advice}")
                if not progress or progress.is_default:  # `keeping_work` then writes a model too
                    raise typer.Exit(SIGNALLED + fit.stopped_by)
        if fit.stopped_by:
            raise typer.Exit(SIGNALLED + fit.stopped_by)
        if fit.is_leader:
            _print_result(fit, result, as_json)


@contextmanager
def _telling_notes() -> Iterator[None]:
    """Typer ends on some exceptions without a word."""
    try:
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            say(note)
        raise


def _introduce(fit: Fit) -> None:
    """What trains, and the memory that the largest batch needs."""
    learner, training, batching = fit.learner, fit.training, fit.batching
    total_bytes, recipe = fit.bytes_needed(), learner.recipe
    values = sum(math.prod(recipe.weights[name].shape) for name in recipe.trainable)
    some = ", ".join(recipe.trainable[-MOST_NAMES_SHOWN:])
    say(f"{values:,} values in {len(recipe.trainable):,} tensors will train{f', among them {some}' if some else ''}.")
    for line in training.describe(batching.size):
        say(line)
    held_out = f" ({len(fit.validation):,} more are held out)" if fit.validation else ""
    say(f"Training on {len(training):,} rows{held_out} for {fit.total_steps:,} steps, in {format_bytes(total_bytes)}.")
    if batching.drops and any(len(each) % batching.size for each in (training, fit.validation) if each):
        say(f"note: the model takes only batches of {batching.size}, so each pass leaves out the rows left over.")


def _run_with_progress(fit: Fit, progress: Progress | None) -> None:
    with progress_bar() as bar:
        task = bar.add_task("Training", total=fit.total_steps, completed=fit.position, note="compiling")
        logged = time.monotonic()
        every = max(fit.total_steps // fit.steps_per_epoch // 10, 1)
        for finished_epoch in fit.run():
            recent, now = fit.losses[-20:], time.monotonic()
            bar.update(task, completed=fit.position, note=(note := f"loss {sum(recent) / len(recent):.4f}"))
            # Of very many short epochs, a task's default, only some get a line.
            if finished_epoch and (not fit.task.name or finished_epoch % every == 0 or fit.position == fit.total_steps):
                held_out = f"; held-out {describe_metrics(fit.metrics)}" if fit.metrics else ""
                say(f"Epoch {finished_epoch}: loss {fit.recent_loss:.4f}{held_out}")
            elif not finished_epoch and fit.history and fit.history[-1][0] == fit.position:
                say(f"Step {fit.position:,}: held-out {describe_metrics(fit.history[-1][1])}")
            elif not notices.is_terminal and now > logged + SECONDS_BETWEEN_LOG_LINES:
                logged = now
                say(f"Step {fit.position} of {fit.total_steps}: {note}, {bar.tasks[0].time_remaining or 0:.0f} s left")
            if progress:
                progress.save_if_due()


def _print_result(fit: Fit, result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        extra = {name: array.tolist() for name, array in fit.last_outputs.items()}
        print_json(result | ({"outputs": extra} if extra else {}))
        return
    lines = [f"{name} = {array}" for name, array in fit.last_outputs.items()]
    if "validation_before" in result:
        lines.append(f"Before training, held-out {describe_metrics(result['validation_before'])}.")
    if result["validation"]:
        is_earlier = result.get("best_step", fit.position) != fit.position
        kept = f", after step {result['best_step']:,}, whose weights are kept" if is_earlier else ""
        lines.append(f"Held-out {describe_metrics(result['validation'])}{kept}.")
        lines += [*detail_lines(result["validation"]), *result["cautions"]]
        if chosen := " and ".join(CHOICES[key] for key in result["chosen_on_validation"]):
            lines.append(
                f"These rows were used to choose {chosen}, so their figures are somewhat optimistic. For unbiased "
                "ones, run `benday evaluate` on other rows."
            )
    if result.get("stopped_early"):
        lines.append(f"Stopped early, since {fit.patience} scores in a row were no better.")
    if result["skipped_steps"]:
        lines.append(f"Skipped {result['skipped_steps']:,} steps that overflowed.")
    curve = f", and its loss curve to {result['curve']}" if "curve" in result else ""
    print_text("\n".join([*lines, f"Wrote {result['output']} after {result['steps']:,} steps{curve}."]))
