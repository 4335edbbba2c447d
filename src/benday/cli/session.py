"""A run of training as the terminal sees it: progress, checkpoints, signals and the result."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from benday.cli.terminal import notices, print_json, print_text, progress_bar, say
from benday.data.fitting import Fit
from benday.report.sizes import format_bytes

SECONDS_BETWEEN_LOG_LINES = 30
SECONDS_BETWEEN_CHECKPOINTS = 60
SIGNALLED = 128  # plus the signal's number is the exit status, as a shell would give


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{key} {value:.2%}" if key == "accuracy" else f"{key} {value:.4f}" for key, value in metrics.items()
    )


def run_fit(fit: Fit, output: Path, as_json: bool, checkpoint: Path | None = None) -> None:
    """Train under a progress bar, export, and print the result."""
    if checkpoint and fit.of_all_ranks(checkpoint.exists())[0]:
        fit.resume(checkpoint)
        say(f"Resuming from {checkpoint}, after batch {fit.position:,}.")
    fit.check_data()
    total_bytes = fit.trainer.plan(fit.training.batch(fit.own(fit.training.batches(fit.batching.size)[0]))).total_bytes
    say(f"Training on {len(fit.training):,} rows for {fit.total_steps:,} steps, in {format_bytes(total_bytes)}.")
    if fit.batching.is_fixed and any(len(each) % fit.batching.size for each in (fit.training, fit.validation) if each):
        say(f"note: the model takes only batches of {fit.batching.size}, so each pass leaves out the rows left over.")
    with _noting_signals() as signals:
        stopped_by = _run_with_progress(fit, checkpoint, signals)
        if checkpoint:
            fit.save(checkpoint)
    rescued = output.with_name(f"{output.stem}.interrupted{output.suffix}")
    if fit.is_leader and not (stopped_by and checkpoint):
        fit.trainer.export(rescued if stopped_by else output)
    if stopped_by:
        where = f"Run the same command to resume from {checkpoint}" if checkpoint else f"The weights are in {rescued}"
        say(f"Interrupted after batch {fit.position:,}. {where}.")
        raise typer.Exit(SIGNALLED + stopped_by)
    if fit.is_leader:
        _print_result(fit, output, as_json)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """A first Ctrl-C or SIGTERM is only noted, so that the run can stop between steps. A second acts as usual."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, usual[number])

    usual = {int(number): signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def _run_with_progress(fit: Fit, checkpoint: Path | None, signals: list[int]) -> int:
    """Returns the signal that stopped it, or zero."""
    with progress_bar() as bar:
        task = bar.add_task("Training", total=fit.total_steps, completed=fit.position, note="compiling")
        logged = saved = time.monotonic()
        for finished_epoch in fit.run():
            recent, now = fit.losses[-20:], time.monotonic()
            bar.update(task, completed=fit.position, note=(note := f"loss {sum(recent) / len(recent):.4f}"))
            if finished_epoch:
                held_out = f"; held-out {describe_metrics(fit.metrics)}" if fit.metrics else ""
                say(f"Epoch {finished_epoch}: loss {fit.recent_loss:.4f}{held_out}")
            elif not notices.is_terminal and now > logged + SECONDS_BETWEEN_LOG_LINES:
                logged = now
                say(f"Step {fit.position} of {fit.total_steps}: {note}, {bar.tasks[0].time_remaining or 0:.0f} s left")
            stops, dues = zip(
                *fit.of_all_ranks((max(signals, default=0), now > saved + SECONDS_BETWEEN_CHECKPOINTS)), strict=True
            )
            if any(stops) and fit.position < fit.total_steps:
                return int(max(stops))
            if checkpoint and any(dues):
                fit.save(checkpoint)
                saved = time.monotonic()
    return 0


def _print_result(fit: Fit, output: Path, as_json: bool) -> None:
    steps, skipped = fit.trainer.step_count, fit.trainer.skipped_steps
    if as_json:
        result = {"steps": steps, "skipped_steps": skipped, "loss": fit.recent_loss, "validation": fit.metrics}
        extra = {name: array.tolist() for name, array in fit.last_outputs.items()}
        print_json(result | {"output": str(output)} | ({"outputs": extra} if extra else {}))
        return
    lines = [f"{name} = {array}" for name, array in fit.last_outputs.items()]
    lines += [f"Held-out {describe_metrics(fit.metrics)}."] if fit.metrics else []
    lines += [f"Skipped {skipped:,} steps that overflowed."] if skipped else []
    print_text("\n".join([*lines, f"Wrote {output} after {steps:,} steps."]))
