"""`benday train`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benday.cli import options, terminal
from benday.cli.session import run_fit
from benday.cli.terminal import say
from benday.data.dataset import Dataset, read_dataset
from benday.data.fitting import Batching, Fit
from benday.errors import InputError
from benday.files import check_writable
from benday.ir.types import is_float
from benday.onnx_io.model import Model, document_of, load
from benday.runtime.replicas import import_mpi, replicas_of
from benday.trainer import Trainer


class ReplicasChoice(StrEnum):
    mpi = "mpi"


def train(
    model_path: options.ModelArgument,
    data: Annotated[Path, typer.Argument(help="A .npz file with an array per model input, and `labels`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the trained ONNX model.")],
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the data. Default: 1.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many updates.")] = None,
    batch_size: options.BatchSize = None,
    lr: Annotated[float | None, typer.Option(min=0, help="Learning rate. Default: the optimizer's.")] = None,
    optimizer_name: options.OptimizerName = "adamw",
    momentum: options.Momentum = None,
    weight_decay: Annotated[float | None, typer.Option(min=0, help="Default: the optimizer's.")] = None,
    loss_name: options.LossName = None,
    validation: Annotated[
        str | None, typer.Option(metavar="FILE|SHARE", help="Data to score after each epoch, or a share to hold out.")
    ] = None,
    trainable: options.Trainable = None,
    frozen: options.Frozen = None,
    outputs: options.Outputs = None,
    micro_batches: options.MicroBatches = 1,
    clip_norm: options.ClipNorm = None,
    memory_limit: options.MemoryLimit = None,
    precision: options.Precision = options.PrecisionChoice.float32,
    loss_scale: options.LossScale = None,
    level: options.Level = options.LevelChoice.default,
    enable: options.Enable = None,
    disable: options.Disable = None,
    plugin: options.Plugin = None,
    batch_norm: options.BatchNorm = options.BatchNormChoice.file,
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
    threads: options.Threads = None,
    seed: options.Seed = 0,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune a model, and write the result as plain ONNX."""
    communicator = import_mpi().COMM_WORLD if replicas else None
    ranks = replicas_of(communicator)
    if ranks and ranks.rank:
        terminal.notices.quiet = True
    else:
        for path in filter(None, (output, checkpoint)):
            check_writable(path)
    model = load(model_path, repair=repair)
    training = read_dataset(data, model.inputs, ["labels"])
    training, held_out = _with_validation(training, validation, model, seed)
    labels = training.arrays.get("labels")
    by_labels = "mse" if labels is not None and is_float(labels.dtype) else "cross-entropy"
    loss = options.choose_loss(loss_name or by_labels, model, None if labels is None else labels.shape)
    if labels is None and not isinstance(loss, str):
        raise InputError(f"{training.name} has no array 'labels'. Add one, or name a loss tensor with --loss.")
    optimizer = options.choose_optimizer(optimizer_name, lr=lr, momentum=momentum, weight_decay=weight_decay)
    trainer = Trainer(
        model,
        loss,
        optimizer,
        trainable=trainable or None,
        frozen=frozen or (),
        outputs=outputs or (),
        threads=threads,
        seed=seed,
        replicas=communicator,
        shard_optimizer=shard_optimizer,
        patterns=options.choose_patterns(level, enable, disable, plugin),
        micro_batches=micro_batches,
        clip_norm=clip_norm,
        memory_limit=memory_limit,
        precision=precision.value,
        loss_scale=options.choose_loss_scale(loss_scale),
        batch_norm=batch_norm.value,
    )
    for note in (*document_of(model).repairs, *document_of(model).cautions):
        say(f"note: {note}")
    batching = Batching.choose(model.inputs, batch_size, ranks.size if ranks else 1)
    del model  # the trainer has its own copy of the weights
    limits = [steps, batching.count(training) * (epochs or 1) if epochs or not steps else None]
    run_fit(
        Fit(trainer, loss, training, held_out, batching, min(filter(None, limits)), seed, ranks),
        output,
        as_json,
        checkpoint,
    )


def _with_validation(training: Dataset, given: str | None, model: Model, seed: int) -> tuple[Dataset, Dataset | None]:
    if given is None:
        return training, None
    try:
        share = float(given)
    except ValueError:
        return training, read_dataset(Path(given), model.inputs, ["labels"])
    if not 0 < share < 1:
        raise InputError(f"--validation is {given}. Give a file, or a share between 0 and 1.")
    return training.split(share, seed)
