"""Writes the model and the loss curve of a complete run, and sums the run up."""

import math
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from benday.base.files import replacing
from benday.base.folders import add_documents
from benday.base.progress import activity
from benday.loop.callbacks.best_weights import BestWeights
from benday.loop.callbacks.callback import Callback
from benday.loop.model_card import documents_of
from benday.loop.run import Run
from benday.models.exporting import format_named
from benday.report.curve import draw_curve
from benday.tasks.metrics.standard import without_details


class WriteResults(Callback):
    """Exports the model, with its card and its loss curve, at the end of a complete run."""

    def __init__(self, best: BestWeights) -> None:
        self._best = best

    def on_training_end(self, run: Run) -> None:
        if not run.is_complete:
            return
        with run.ranks.together(), activity(f"Writing {run.output}"):
            if run.ranks.is_leader:
                self._write(run)
        run.written_score = run.ranks.broadcast(run.written_score)

    def _write(self, run: Run) -> None:
        run.trainer.export(run.output, format=run.format, dtype=run.dtype, parameters=self._best.to_write(run))
        run.written_score = run.score_output() if run.score_output else None
        if run.output.is_dir():
            add_documents(run.output, documents_of(run, summarize(run)))
        if run.task.name:
            validation_losses = [(step, metrics["loss"]) for step, metrics in run.history.metrics.items()]
            with replacing(_curve_path(run)) as file:
                file.write(draw_curve(run.losses, run.position, validation_losses).encode())


def _curve_path(run: Run) -> Path:
    return run.output.with_name(f"{format_named(run.format).stem_of(run.output)}.loss.svg")


def summarize(run: Run) -> dict[str, Any]:
    """Return what `benday train --json` prints for a complete run."""
    metrics, before = run.history.best, run.history.metrics.get(0)
    best_step = run.history.best_step if metrics else run.position
    result: dict[str, Any] = {
        "steps": run.trainer.step_count,
        "skipped_steps": run.trainer.skipped_steps,
        "loss": run.recent_loss,
        "validation": metrics,
        "output": str(run.output),
        "history": _history(run),
        "cautions": _warnings(run),
    }
    if metrics:
        # What the validation set has decided about the written model flatters its metrics.
        choices = {"step": best_step != run.position, "bias": run.corrects_bias}
        result["chosen_on_validation"] = [choice for choice, was_made in choices.items() if was_made]
    if run.written_score:
        result |= {"dtype": run.written_score.dtype, "written_loss": run.written_score.loss}
        result["cautions"] += run.written_score.warnings
    if run.patience:
        result["stopped_early"] = run.position < run.total_steps
    if run.chooses_best or run.task.name:
        result["best_step"] = best_step
    if run.task.name:
        result["curve"] = str(_curve_path(run))
    if run.task.name and before:
        result["validation_before"] = before
    return result


def _history(run: Run) -> list[dict[str, Any]]:
    """Return an entry for each epoch and each validation, with the mean loss of the steps since the one before."""
    metrics, first = run.history.metrics, run.position - len(run.losses)  # a resume has only the latest losses
    ends = sorted({*metrics, *range(run.steps_per_epoch, run.position, run.steps_per_epoch), run.position})
    entries = []
    for start, end in pairwise([0, *ends]):
        losses = list(filter(math.isfinite, run.losses[max(start - first, 0) : max(end - first, 0)]))
        entry = {"step": end, "epoch": end / run.steps_per_epoch, "loss": fmean(losses) if losses else None}
        entries.append(entry | {"validation": without_details(metrics[end]) if end in metrics else None})
    return entries


def _warnings(run: Run) -> list[str]:
    history = run.history
    metrics, before = history.best, history.metrics.get(0)
    warnings = [*run.warnings, *(run.task.metrics.warnings(metrics) if metrics else ())]
    if metrics and before and history.sort_key(metrics) >= history.sort_key(before):
        warnings.append("The model does no better than before tuning.")
    return warnings
