"""The documents of an output folder: run.toml, which repeats the run, and the model card README.md."""

import json
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from benday.base.config_files import PYTHON_OBJECT, format_config, python_object
from benday.base.folders import MODEL_CARD, RUN_CONFIG
from benday.data.collation.audio import AudioDataset
from benday.formats.hub import is_on_hub
from benday.loop.run import Run
from benday.tasks.metrics.describing import detail_lines, format_metric

#: What the Hugging Face hub calls each task.
PIPELINE_TAGS = {
    "chat": "text-generation",
    "lm": "text-generation",
    "seq2seq": "text-generation",
    "masked-lm": "fill-mask",
    "tag": "token-classification",
    "qa": "question-answering",
    "transcribe": "automatic-speech-recognition",
    "embed": "sentence-similarity",
}
ROW_TASKS = ("classify", "multi-label", "regress")


def documents_of(run: Run, result: Mapping[str, Any]) -> dict[str, str]:
    """Return the text of each document by its file's name. `result` is what `finetune` returns."""
    card = [*_front_matter(run), "", *_description(run), "", *_results(run, result), *_training(run, result)]
    return {RUN_CONFIG: _run_config(run), MODEL_CARD: "\n".join(card) + "\n"}


def _run_config(run: Run) -> str:
    options = dict(run.recipe.options)
    if run.wants_early_stop:
        options["callbacks"] = python_object(f"one that stopped the run after step {run.position}")
    comments = [
        f"Benday {version('benday')} made this model. To repeat the run, from the folder in which it started:",
        f"  benday train --config PATH/{RUN_CONFIG} -o OUTPUT",
    ]
    if run.was_resumed and isinstance(run.checkpoint, Path):
        comments.append("The run went on from a named checkpoint, whose own run may have had another number of steps.")
    return "".join(f"# {comment}\n" for comment in comments) + format_config(options)


def _front_matter(run: Run) -> Iterator[str]:
    """Yield the card's YAML header, which the hub reads. Each value is JSON, which is YAML too."""
    pipeline = PIPELINE_TAGS.get(run.task.written_as or run.task.name or "")
    if run.task.name in ROW_TASKS:
        medium = "audio" if isinstance(run.training, AudioDataset) else "image"
        pipeline = "text-classification" if run.pace.unit == "tokens" else f"{medium}-classification"
    elif run.task.data.has_images:
        pipeline = "image-text-to-text" if run.task.writes_text else "zero-shot-image-classification"
    header = {
        "library_name": "peft" if run.format == "peft" else run.recipe.library,
        "base_model": run.recipe.base_model,
        "pipeline_tag": pipeline,
        "tags": ["benday"],
    }
    yield "---"
    yield from (f"{key}: {json.dumps(value)}" for key, value in header.items() if value)
    yield "---"


def _public_name(source: Any) -> str | None:
    """Return how a card names a model or data: without the folders of its author's machine."""
    names = source if isinstance(source, list) else [source]
    if not all(isinstance(name, str) and not name.startswith(PYTHON_OBJECT) for name in names):
        return None
    return ", ".join(f"`{name if is_on_hub(name) else PurePath(name).name or name}`" for name in names)


def _description(run: Run) -> Iterator[str]:
    recipe = run.recipe
    base = f"`{recipe.base_model}`" if recipe.base_model else _public_name(recipe.options.get("model"))
    base = base or "a pretrained model"
    subject = f"A LoRA adapter for {base}" if run.format == "peft" else f"A version of {base}"
    task = f" for the task `{run.task.name}`" if run.task.name else ""
    data = _public_name(recipe.options.get("data"))
    yield f"# {run.output.name}"
    yield ""
    yield f"{subject}, tuned{task} on {len(run.training):,} rows{f' of {data}' if data else ''}."


def _results(run: Run, result: Mapping[str, Any]) -> Iterator[str]:
    yield from ("## Results", "")
    metrics = result["validation"]
    if not metrics or not run.validation:
        yield from ("No rows were held out, so the model has not been scored.", "")
        return
    columns = {
        "Baseline": metrics.get("baseline"),
        "Before tuning": result.get("validation_before"),
        "This model": metrics,
    }
    scores = {title: column for title, column in columns.items() if column}
    yield from (f"On {len(run.validation):,} validation rows:", "")
    yield f"| Metric | {' | '.join(scores)} |"
    yield "|---" * (len(scores) + 1) + "|"
    for name in (name for name, value in metrics.items() if isinstance(value, float)):
        cells = [
            format_metric(name, column[name]) if column.get(name) is not None else "" for column in scores.values()
        ]
        yield f"| {name} | {' | '.join(cells)} |"
    yield ""
    if result.get("written_loss") is not None:
        yield from (f"As written in {result['dtype']}, the validation loss is {result['written_loss']:.4f}.", "")
    if classes := list(detail_lines({key: metrics[key] for key in ("classes", "confusion") if key in metrics})):
        yield from ("```text", *classes, "```", "")
    if result["chosen_on_validation"]:
        chosen = " and ".join(result["chosen_on_validation"])
        yield from (f"These rows were used to choose the {chosen}, so their figures are somewhat optimistic.", "")
    for caution in result["cautions"]:
        yield from (caution, "")


def _training(run: Run, result: Mapping[str, Any]) -> Iterator[str]:
    kept_step = result.get("best_step", run.position)
    facts = {
        "Steps": f"{run.position:,}, which is {run.position / run.steps_per_epoch:.3g} epochs",
        "Weights": f"Those after step {kept_step:,}",
        "Batch size": run.batching.size,
        "Optimizer": type(run.trainer.optimizer).__name__,
        "Learning rate": run.schedule.summary,
        "LoRA's rank": run.recipe.lora_rank,
        "Precision": run.evaluator.settings.precision,
        "Loss in the last epoch": f"{result['loss']:.4f}",
    }
    yield from ("## Training", "", "| | |", "|---|---|")
    yield from (f"| {name} | {value} |" for name, value in facts.items() if value)
    yield ""
    yield f"Benday {version('benday')} trained it. `benday train --config {RUN_CONFIG}` repeats the run."
