"""The options that only `benday train` has. Each field has the name of its argument of `prepare` or `finetune`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benday.cli import options
from benday.cli.export import DtypeOption, FormatOption
from benday.cli.options import Section, flag
from benday.loop.schedules import DECAYS
from benday.tasks.catalog import all_tasks


class AugmentChoice(StrEnum):
    """The values of --augment."""

    flip = "flip"
    crop = "crop"


class ReplicasChoice(StrEnum):
    """The values of --replicas."""

    mpi = "mpi"


@dataclass
class TrainOptions:
    """To add an option, give it a field here and an argument of that name in `prepare` or in `RunSettings`."""

    # The common ones

    task: Annotated[
        str | None,
        typer.Option(
            metavar=f"[{'|'.join(all_tasks())}]",
            help="What the model learns, which decides its head, its loss and the defaults. Default: what the labels "
            "suggest; a .npz file trains the model as it is.",
        ),
    ] = None
    format: FormatOption = None
    dtype: DtypeOption = None
    epochs: Annotated[
        int | None, typer.Option(min=1, help="Passes over the data. Default: 1, or more for a task with little data.")
    ] = None
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many updates.")] = None
    batch_size: options.BatchSize = None
    lr: Annotated[
        float | None,
        typer.Option(min=0, help="The peak learning rate. Default: the task's, or the optimizer's."),
    ] = None
    validation: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|SHARE",
            help="Data to score after each epoch, or a share to hold out. Default: 0.1 for a task, else 0.",
        ),
    ] = None
    seed: options.Seed = 0

    # Reading the data

    text: options.Text = None
    label: options.Label = None
    tokenizer: options.Tokenizer = None
    max_length: options.MaxLength = None
    image_size: Annotated[
        int | None,
        flag(
            Section.DATA,
            min=4,
            help="The side of an image in pixels, or for chat the largest. Default: the model's, or 224.",
        ),
    ] = None
    augment: Annotated[
        list[AugmentChoice] | None,
        flag(Section.DATA, help="Mirror training images, or crop them, at random. Give it twice for both."),
    ] = None
    encoding: options.Encoding = None
    chat_template_kwargs: options.ChatTemplateKwargs = None
    language: options.Language = None

    # For some tasks

    beta: Annotated[
        float | None,
        flag(Section.TASKS, help="For dpo and kto: how firmly the model is held near its start. Default: 0.1."),
    ] = None
    reward: Annotated[
        list[str] | None,
        flag(
            Section.TASKS, metavar="FILE.py:NAME", help="For grpo: a function that scores answers. Several are added."
        ),
    ] = None
    samples: Annotated[
        int | None, flag(Section.TASKS, min=2, help="For grpo: the answers to sample for each prompt. Default: 8.")
    ] = None
    max_new_tokens: Annotated[
        int | None, flag(Section.TASKS, min=1, help="For grpo: the most tokens of a sampled answer. Default: 256.")
    ] = None
    teacher: Annotated[
        str | None, flag(Section.TASKS, metavar="MODEL", help="Distil this model. The data then needs no labels.")
    ] = None
    query_prefix: Annotated[
        str | None,
        flag(Section.TASKS, metavar="TEXT", help="For embed: what comes before a query. Default: the model's prompt."),
    ] = None
    document_prefix: Annotated[
        str | None, flag(Section.TASKS, metavar="TEXT", help="For embed: the same for positives and negatives.")
    ] = None
    matryoshka: Annotated[
        str | None,
        flag(Section.TASKS, metavar="N,N", help="For embed: also train the vectors cut to these sizes, as in 256,128."),
    ] = None
    train_vision: Annotated[
        bool,
        flag(
            Section.TASKS, "--train-vision", help="For chat with images: train the vision tower too. Default: frozen."
        ),
    ] = False

    # Optimization

    schedule: Annotated[
        str | None,
        flag(
            Section.OPTIMIZATION,
            metavar=f"[{'|'.join(DECAYS)}]",
            help="How the learning rate falls after the warmup. Default: linear for a task, else constant.",
        ),
    ] = None
    warmup: Annotated[
        float | None,
        flag(
            Section.OPTIMIZATION,
            metavar="N|SHARE",
            help="Steps in which the learning rate rises from zero. Default: a tenth, or none if it is constant.",
        ),
    ] = None
    weight_decay: Annotated[
        float | None, flag(Section.OPTIMIZATION, min=0, help="The weight decay. Default: the optimizer's.")
    ] = None
    class_weights: Annotated[
        bool, flag(Section.OPTIMIZATION, help="Weigh the classes of imbalanced data in the loss.")
    ] = True

    # Validation, logs and checkpoints

    patience: Annotated[
        int | None,
        flag(Section.RECORDS, min=1, help="Early stopping: end after this many validation scores with no gain."),
    ] = None
    maximize: Annotated[
        str | None,
        flag(
            Section.RECORDS,
            metavar="METRIC",
            help="Keep the step with this metric's highest value. Default: the task's.",
        ),
    ] = None
    minimize: Annotated[
        str | None, flag(Section.RECORDS, metavar="METRIC", help="Keep the step with this metric's lowest value.")
    ] = None
    log_dir: Annotated[
        Path | None, flag(Section.RECORDS, metavar="DIR", help="Write metrics.jsonl and TensorBoard's files there.")
    ] = None
    checkpoint: Annotated[
        Path | None,
        flag(
            Section.RECORDS,
            metavar="FILE",
            help="Save all state here as training goes, and resume from it if it exists. Default: a long run saves "
            "beside its output, until it succeeds.",
        ),
    ] = None
    no_checkpoint: Annotated[
        bool, flag(Section.RECORDS, "--no-checkpoint", help="Save no state, and never resume.")
    ] = False

    # Memory, and several processes

    offload: options.Offload = None
    replicas: Annotated[
        ReplicasChoice | None, flag(Section.REPLICAS, help="Share each batch among the ranks of mpiexec or srun.")
    ] = None
    shard_optimizer: Annotated[
        bool, flag(Section.REPLICAS, "--shard-optimizer", help="Divide the optimizer's state among the replicas.")
    ] = False
    shard_weights: Annotated[
        bool, flag(Section.REPLICAS, "--shard-weights", help="Divide that state and the weights among the replicas.")
    ] = False
