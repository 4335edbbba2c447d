"""A run of training as the terminal sees it: its signals and its result."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from benday.base.platforms import WARNING_SIGNALS
from benday.cli.terminal import print_json, print_text, say
from benday.loop.callbacks.callback import Callback
from benday.loop.callbacks.progress import ShowProgress
from benday.loop.callbacks.results import summarize
from benday.loop.callbacks.signals import SIGNALLED
from benday.loop.finetuning import fit
from benday.loop.run import Run
from benday.models.exporting import format_named
from benday.tasks.metrics.describing import describe_metrics, detail_lines

CHOICES = {"step": "the step whose weights are kept", "bias": "the classifier's bias"}


def fit_in_terminal(run: Run, as_json: bool) -> None:
    """Train under a progress bar, export, and print the result."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as a script's background jobs start
        signal.signal(signal.SIGINT, signal.default_int_handler)
    callbacks = [ShowProgress(say), _ReportInterruption(wants_model=not isinstance(run.checkpoint, Path))]
    with _telling_notes():
        # In a user's program, native code may have handlers for these signals that Python cannot see.
        fit(run, say, callbacks, WARNING_SIGNALS)
    if not run.is_complete:
        raise typer.Exit(SIGNALLED + run.stopped_by)
    if run.ranks.is_leader:
        _print_result(run, summarize(run), as_json)


class _ReportInterruption(Callback):
    """Says how to resume after a signal. With `wants_model` it then raises, so that the emergency save writes one."""

    def __init__(self, wants_model: bool) -> None:
        self._wants_model = wants_model

    def on_finish(self, run: Run) -> None:
        if run.is_complete:
            return
        path = run.checkpoint_path
        advice = f" Run the same command to resume from {path}." if path and path.exists() else ""
        say(f"Interrupted after batch {run.position:,}.{advice}")
        if self._wants_model:
            raise typer.Exit(SIGNALLED + run.stopped_by)


@contextmanager
def _telling_notes() -> Iterator[None]:
    """Show an exception's notes, since Typer ends on some exceptions without a word."""
    try:
        yield
    except BaseException as error:
        for note in getattr(error, "__notes__", ()):
            say(note)
        raise


def _print_result(run: Run, result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        extra = {name: array.tolist() for name, array in run.last_outputs.items()}
        print_json(result | ({"outputs": extra} if extra else {}))
        return
    lines = [f"{name} = {array}" for name, array in run.last_outputs.items()]
    if "validation_before" in result:
        lines.append(f"Before training, validation {describe_metrics(result['validation_before'])}.")
    if result["validation"]:
        is_earlier = result.get("best_step", run.position) != run.position
        kept = f", after step {result['best_step']:,}, whose weights are kept" if is_earlier else ""
        lines.append(f"Validation {describe_metrics(result['validation'])}{kept}.")
        if result.get("written_loss") is not None:
            lines.append(f"As written in {result['dtype']}, the validation loss is {result['written_loss']:.4f}.")
        lines += [*detail_lines(result["validation"]), *result["cautions"]]
        if chosen := " and ".join(CHOICES[key] for key in result["chosen_on_validation"]):
            lines.append(
                f"These rows were used to choose {chosen}, so their figures are somewhat optimistic. For unbiased "
                "ones, run `benday evaluate` on other rows."
            )
    if result.get("stopped_early"):
        lines.append(f"Stopped early, since {run.patience} scores in a row were no better.")
    if result["skipped_steps"]:
        lines.append(f"Skipped {result['skipped_steps']:,} steps that overflowed.")
    curve = f", and its loss curve to {result['curve']}" if "curve" in result else ""
    lines.append(f"Wrote {result['output']} after {result['steps']:,} steps{curve}.")
    if advice := format_named(run.format).advice(run.output):
        lines.append(advice)
    print_text("\n".join(lines))
