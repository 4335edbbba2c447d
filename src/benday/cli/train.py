"""`benday train`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benday.base.errors import InputError
from benday.base.files import check_writable
from benday.cli import options, terminal
from benday.cli.groups import StepOptions
from benday.cli.session import fit_in_terminal
from benday.cli.terminal import say
from benday.distributed.launchers import launched_processes, require_joined
from benday.distributed.replicas import import_mpi, replicas_of, together
from benday.loop.building import build_run
from benday.loop.callbacks.checkpointing import defaults_of_run
from benday.loop.outputs import reserving_outputs
from benday.models.exporting import all_formats, format_named
from benday.models.loading import load
from benday.models.pretrained.peft_writing import loading_advice
from benday.tasks.catalog import all_tasks
from benday.tasks.jobs.preparing import prepare


class AugmentChoice(StrEnum):
    """The values of --augment."""

    flip = "flip"
    crop = "crop"


class ReplicasChoice(StrEnum):
    """The values of --replicas."""

    mpi = "mpi"


def train(
    *,
    model_path: options.ModelArgument,
    data: Annotated[
        Path,
        typer.Argument(
            help="A CSV, TSV or JSON Lines file with the columns text (or numbers, or images' paths) and label; plain "
            "text; a folder with a folder of images per class; or a .npz file with an array per model input, and "
            "labels."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where to write the result. Default: tuned.onnx, or the folder tuned."),
    ] = None,
    format: Annotated[
        str,
        typer.Option(
            metavar=f"[{'|'.join(all_formats())}]",
            help="For a pretrained model also a folder that transformers loads, or one of adapters for PEFT.",
        ),
    ] = "onnx",
    task: Annotated[
        str | None,
        typer.Option(
            metavar=f"[{'|'.join(all_tasks())}]",
            help="Gives the model the right head and defaults. Default: what the labels suggest; a .npz file trains "
            "the model as it is.",
        ),
    ] = None,
    text: options.Text = None,
    label: options.Label = None,
    tokenizer: options.Tokenizer = None,
    max_length: Annotated[
        int | None,
        typer.Option(min=4, help="Tokens per row. Default: up to 256, 128 for lm and masked-lm, 512 for chat."),
    ] = None,
    image_size: Annotated[int | None, typer.Option(min=4, help="Pixels a side. Default: the model's, or 224.")] = None,
    augment: Annotated[
        list[AugmentChoice] | None,
        typer.Option(help="Mirror training images, or crop them, at random. Give it twice for both."),
    ] = None,
    encoding: options.Encoding = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Passes over the data. Default: 1, or more for a task with little data.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many updates.")] = None,
    batch_size: options.BatchSize = None,
    lr: Annotated[
        float | None,
        typer.Option(min=0, help="Learning rate; for a task, its peak. Default: the task's or optimizer's."),
    ] = None,
    weight_decay: Annotated[float | None, typer.Option(min=0, help="Default: the optimizer's.")] = None,
    validation: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|SHARE",
            help="Data to score after each epoch, or a share to hold out. Default: 0.1 for a task, else 0.",
        ),
    ] = None,
    patience: Annotated[
        int | None, typer.Option(min=1, help="Stop once this many validation scores in a row are no better.")
    ] = None,
    class_weights: Annotated[bool, typer.Option(help="Let rare classes count for more in the loss.")] = True,
    step: StepOptions,
    context: typer.Context,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Save all state here as training goes, and resume from it if it exists. Default: a long run saves "
            "beside its output, until it succeeds.",
        ),
    ] = None,
    no_checkpoint: Annotated[bool, typer.Option("--no-checkpoint", help="Save no state, and never resume.")] = False,
    replicas: Annotated[
        ReplicasChoice | None, typer.Option(help="Share each batch among the ranks of mpiexec or srun.")
    ] = None,
    shard_optimizer: Annotated[
        bool, typer.Option("--shard-optimizer", help="Divide its state among the replicas.")
    ] = False,
    shard_weights: Annotated[
        bool, typer.Option("--shard-weights", help="Divide that state and the weights among the replicas.")
    ] = False,
    offload: options.Offload = None,
    seed: options.Seed = 0,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune a model, and write the result as plain ONNX, or for transformers or PEFT.

    \b
    benday train hf://distilbert/distilbert-base-uncased reviews.csv --format transformers -o tuned
    benday train hf://distilbert/distilgpt2 notes.txt --task lm --lora 8 --format peft -o adapter
    benday train resnet.onnx photos/ --task classify --memory-limit 1GiB -o tuned.onnx
    """
    communicator = _communicator(replicas)
    ranks = replicas_of(communicator)
    is_named, output = bool(output), output or Path(f"tuned{format_named(format).suffix}")
    terminal.notices.quiet = bool(ranks and ranks.rank)
    if checkpoint and no_checkpoint:
        raise InputError("--checkpoint and --no-checkpoint contradict each other. Give one.")
    data_files = [data, Path(validation)] if validation else [data]
    context.with_resource(reserving_outputs(output, format, checkpoint, data_files, ranks, may_replace=is_named))
    with together(ranks):
        if checkpoint and not (ranks and ranks.rank):
            check_writable(checkpoint, spared=[model_path])
    optimizer = step.optimizer(weight_decay=weight_decay)
    arguments = step.for_trainer() | {"replicas": communicator, "offload": offload}
    arguments |= {"shard_optimizer": shard_optimizer, "shard_weights": shard_weights}
    defaults = defaults_of_run(checkpoint) if checkpoint else {}
    defaults = ranks.agree(defaults)[0] if ranks else defaults
    if (source := context.get_parameter_source("precision")) and source.name == "DEFAULT":
        arguments["precision"] = defaults.get("precision")
    with together(ranks):
        job = prepare(
            load(model_path, repair=repair),
            data,
            task=task,
            validation=validation,
            text=text,
            label=label,
            tokenizer=tokenizer,
            max_length=max_length,
            image_size=image_size,
            encoding=encoding,
            loss=step.loss,
            lora=step.lora,
            lora_targets=step.lora_targets,
            base_bits=step.base_bits,
            class_weights=class_weights and defaults.get("class_weights", True),
            augment=[augment_choice.value for augment_choice in augment or ()],
            seed=seed,
            device="cpu" if shard_weights else step.device,  # a trial run of the whole model may fit no card
        )
    try:
        run = build_run(
            job,
            output,
            arguments,
            format=format,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            optimizer=optimizer,
            patience=patience,
            autosaves=not checkpoint and not no_checkpoint,
        )
    finally:  # the notes may explain an error
        terminal.say_notes(job.notes)
    if format == "peft" and (advice := loading_advice(job.model)):
        say(f"note: {advice}")
    del job  # the trainer has its own copy of the weights
    fit_in_terminal(run, as_json, False if no_checkpoint else checkpoint)


def _communicator(replicas: ReplicasChoice | None) -> object:
    if not replicas:
        if (count := launched_processes()) > 1:
            say(f"note: each of the {count} processes trains alone. To share one job, add --replicas mpi.")
        return None
    world = import_mpi().COMM_WORLD
    require_joined(world.size)
    return world
