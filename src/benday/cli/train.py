"""`benday train`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benday.base.files import check_writable
from benday.cli import options, terminal
from benday.cli.groups import StepOptions
from benday.cli.session import run_fit
from benday.cli.terminal import say
from benday.distributed.replicas import import_mpi, replicas_of
from benday.models.model import load
from benday.tasks.finetuning import build_fit
from benday.tasks.preparing import prepare


class ReplicasChoice(StrEnum):
    mpi = "mpi"


def train(
    *,
    model_path: options.ModelArgument,
    data: Annotated[
        Path,
        typer.Argument(
            help="A CSV, TSV or JSON Lines file with the columns text (or numbers) and label; plain text; a folder "
            "with a folder of images per class; or a .npz file with an array per model input, and labels."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the trained ONNX model.")],
    task: Annotated[
        options.TaskChoice | None,
        typer.Option(
            help="Gives the model the right head and defaults. Default: what the labels suggest; a .npz file trains "
            "the model as it is."
        ),
    ] = None,
    text: options.Text = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="Default: the column called label.")] = None,
    tokenizer: options.Tokenizer = None,
    max_length: Annotated[
        int | None, typer.Option(min=4, help="Tokens per row. Default: up to 256, or 128 for language models.")
    ] = None,
    image_size: Annotated[int | None, typer.Option(min=4, help="Pixels a side. Default: the model's, or 224.")] = None,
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
    step: StepOptions,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save all state here as training goes; resume from it if it exists."),
    ] = None,
    replicas: Annotated[
        ReplicasChoice | None, typer.Option(help="Share each batch among the ranks of mpiexec.")
    ] = None,
    shard_optimizer: Annotated[
        bool, typer.Option("--shard-optimizer", help="Divide its state among the replicas.")
    ] = False,
    seed: options.Seed = 0,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune a model, and write the result as plain ONNX.

    \b
    benday train hf://Xenova/all-MiniLM-L6-v2 reviews.csv --task classify -o tuned.onnx
    benday train distilgpt2.onnx notes.txt --task lm --lora 8 --tokenizer hf://distilbert/distilgpt2 -o tuned.onnx
    benday train resnet.onnx photos/ --task classify --memory-limit 1GiB -o tuned.onnx
    """
    communicator = import_mpi().COMM_WORLD if replicas else None
    ranks = replicas_of(communicator)
    if ranks and ranks.rank:
        terminal.notices.quiet = True
    else:
        check_writable(output, spared=filter(None, (data, validation, checkpoint, checkpoint and f"{checkpoint}.best")))
        if checkpoint:
            check_writable(checkpoint, spared=[data, model_path])
    optimizer = step.optimizer(lr=lr, weight_decay=weight_decay)
    arguments = step.for_trainer() | {"replicas": communicator, "shard_optimizer": shard_optimizer}
    job = prepare(
        load(model_path, repair=repair),
        data,
        task=task and task.value,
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
        seed=seed,
    )
    for note in job.notes:
        say(f"note: {note}")
    fit = build_fit(job, epochs, steps, batch_size, lr, optimizer, arguments)
    del job  # the trainer has its own copy of the weights
    run_fit(fit, output, as_json, checkpoint)
