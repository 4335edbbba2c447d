"""`benday train`"""

import inspect
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from benday.base.errors import InputError
from benday.base.files import check_writable
from benday.cli import options, terminal
from benday.cli.config import Config, data_in_config
from benday.cli.groups import StepOptions
from benday.cli.session import fit_in_terminal
from benday.cli.terminal import say
from benday.cli.train_options import TrainOptions
from benday.data.finding.finder import FileList, local_paths
from benday.distributed.launchers import launched_processes
from benday.distributed.ranks import Ranks
from benday.distributed.replicas import replicas_of
from benday.loop.building import build_run
from benday.loop.callbacks.checkpointing import defaults_of_run
from benday.loop.outputs import reserving_outputs
from benday.loop.settings import communicator_of, run_settings
from benday.models.exporting import format_named
from benday.models.loading import load
from benday.models.pretrained.peft_writing import loading_advice
from benday.tasks.jobs.preparing import Job, prepare, setup_of


def train(
    *,
    model: options.ModelArgument,
    data: Annotated[
        list[str] | None,
        typer.Argument(
            help="Files of CSV, JSON, Parquet, Excel or text; a pattern; a folder of splits, or of images or sounds "
            "by class; hf://datasets/OWNER/NAME; or a .npz file with an array for each input."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where to write the result. Default: tuned.onnx, or the folder tuned."),
    ] = None,
    training: TrainOptions,
    step: StepOptions,
    config: Config = None,  # it has become the defaults of the others
    repair: options.Repair = True,
    as_json: options.Json = False,
    context: typer.Context,
) -> None:
    """Train or fine-tune a model, and write it for transformers, PEFT, llama.cpp or an ONNX runtime.

    \b
    benday train hf://distilbert/distilbert-base-uncased reviews.csv -o tuned
    benday train hf://distilbert/distilgpt2 notes.txt --task lm --lora 8 --format peft -o adapter
    benday train hf://HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --task chat -o tuned.gguf
    benday train resnet.onnx photos/ --task classify --memory-limit 1GiB -o photos.onnx
    """
    data = data or data_in_config(context)
    _require_one_validation_argument(data)
    ranks = _join_ranks(training.replicas)
    for_job, for_run = _route_options(training, step, context)
    settings = run_settings(for_run)
    is_named, output = bool(output), output or Path(f"tuned{format_named(settings.format or 'onnx').suffix}")
    data_files = [*local_paths(FileList(data)), *local_paths(training.validation)]
    with ranks.together():
        base = load(model, repair=repair)
    format = settings.output_format(output, base)
    context.with_resource(reserving_outputs(output, format, settings, data_files, ranks.replicas, may_replace=is_named))
    if checkpoint := settings.named_checkpoint:
        with ranks.together():
            if ranks.is_leader:
                check_writable(checkpoint, spared=[model])
        if not ranks.broadcast(defaults_of_run(checkpoint)).get("class_weights", True):
            for_job["class_weights"] = False

    with ranks.together():
        job = prepare(base, FileList(data), **for_job)
    del base  # the job may have quantized its weights
    _record_loading(job, model, repair, step.plugin)

    try:
        run = build_run(job, output, for_run)
    finally:  # the notes may explain an error
        terminal.say_notes(job.notes)
    if run.format == "peft" and (advice := loading_advice(job.model)):
        say(f"note: {advice}")
    del job  # the trainer has its own copy of the weights
    fit_in_terminal(run, as_json)


def _require_one_validation_argument(data: list[str]) -> None:
    """Refuse `--validation A B`, as a shell makes of a pattern, since B would be trained on."""
    for flag, value, following in zip(sys.argv, sys.argv[1:], sys.argv[2:], strict=False):
        if flag == "--validation" and os.path.exists(value) and len(data) > 1 and following in data:
            raise InputError(
                f"--validation takes one argument, so {following!r} would be training data. To validate on several "
                "files, give their folder or a pattern in quotes. To train on it, name it before --validation."
            )


def _record_loading(job: Job, model: str, repair: bool, plugins: list[Path] | None) -> None:
    """Add to the job's record what `prepare` has not seen, since it got a model that was loaded already."""
    recorded = setup_of(job).arguments.given
    recorded["model"] = model
    if not repair:
        recorded["repair"] = False
    if plugins:
        recorded["plugin"] = list(map(str, plugins))


def _join_ranks(replicas: str | None) -> Ranks:
    """Return this process's place among those of the job, and silence all but the first."""
    if not replicas and (count := launched_processes()) > 1:
        say(f"note: each of the {count} processes trains alone. To share one job, add --replicas mpi.")
    ranks = Ranks(replicas_of(communicator_of(replicas)))
    terminal.notices.quiet = not ranks.is_leader
    return ranks


def _route_options(
    training: TrainOptions, step: StepOptions, context: typer.Context
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments for `prepare`, and those that `finetune` would get."""
    arguments = {name: _plain(value) for name, value in (vars(training) | step.as_arguments()).items()}
    del arguments["plugin"], arguments["no_checkpoint"]  # the plugins have been loaded
    arguments["checkpoint"] = _checkpoint(training, context)
    if _source_of("precision", context) == "DEFAULT":  # the task chooses
        arguments["precision"] = None
    of_prepare = inspect.signature(prepare).parameters
    for_job = {name: value for name, value in arguments.items() if name in of_prepare}
    for_run = {name: value for name, value in arguments.items() if name not in of_prepare or name == "device"}
    if training.shard_weights:  # a trial run of the whole model may fit no card
        for_job["device"] = "cpu"
    return for_job, for_run


def _plain(value: Any) -> Any:
    """Return an option's value as a Python user would give it: a choice as its string, and no empty list."""
    if isinstance(value, list):
        return [_plain(item) for item in value] or None
    return value.value if isinstance(value, Enum) else value


def _checkpoint(training: TrainOptions, context: typer.Context) -> Path | bool | None:
    """Return `finetune`'s argument for the two flags. One on the command line beats the other in a config file."""
    if not (training.checkpoint and training.no_checkpoint):
        return False if training.no_checkpoint else training.checkpoint
    if _source_of("checkpoint", context) == "DEFAULT_MAP":
        return False
    if _source_of("no_checkpoint", context) == "DEFAULT_MAP":
        return training.checkpoint
    raise InputError("--checkpoint and --no-checkpoint contradict each other. Give one.")


def _source_of(name: str, context: typer.Context) -> str | None:
    """Return where an option's value is from: "COMMANDLINE", "DEFAULT_MAP" for a config file, or "DEFAULT"."""
    source = context.get_parameter_source(name)
    return source.name if source else None
