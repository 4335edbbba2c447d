"""`benday export-c`"""

from pathlib import Path
from typing import Annotated

import typer

from benday.api.trainer import Trainer, parts_of
from benday.backends.cpu.standalone.targets import PROCESSORS
from benday.base.errors import InputError
from benday.base.folders import check_folder
from benday.base.progress import activity
from benday.base.sizes import format_bytes
from benday.cli import options
from benday.cli.groups import StepOptions
from benday.cli.shapes import Shapes, stand_in_batch, stand_in_labels
from benday.cli.terminal import print_json, print_text
from benday.models.loading import load
from benday.runtime.training import c_export
from benday.tasks.named_losses import loss_named
from benday.training.step_spec import GRADIENT


def export_c(
    *,
    model_path: options.ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    shapes: Shapes = None,
    name: Annotated[str, typer.Option(help="What the files and the C names begin with.")] = "model",
    target: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(PROCESSORS)}.")] = "host",
    weight_decay: Annotated[
        float | None, typer.Option(min=0, help="The weight decay. Default: the optimizer's.")
    ] = None,
    step: StepOptions,
    seed: Annotated[int, typer.Option(min=0, help="Decides the adapters' first values and the dropout masks.")] = 0,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Write a training step as stand-alone C."""
    if step.device != "cpu":
        raise InputError("The exported C runs on a CPU. Drop --device, and choose the processor with --target.")
    if any(tensor.startswith(GRADIENT) for tensor in step.outputs or ()):
        raise InputError("The exported C returns no gradients. Name only the model's tensors in --outputs.")
    check_folder(output, [model_path])
    model = step.adapted(load(model_path, repair=repair), seed)
    loss = loss_named(step.loss or "cross-entropy", model)
    batch = stand_in_batch(model.inputs, shapes or [])
    trainer = Trainer(model, loss, step.optimizer(weight_decay=weight_decay), **step.for_trainer(), seed=seed)
    batch = stand_in_labels(model, loss, batch) | batch
    with activity(f"Writing {output}"):
        library = c_export.export_c(*parts_of(trainer), output, batch, name, target)
    if as_json:
        print_json({"output": str(output), "state_bytes": library.state_bytes, "arena_bytes": library.arena_bytes})
    else:
        sizes = f"{format_bytes(library.state_bytes)} of state and an arena of {format_bytes(library.arena_bytes)}"
        print_text(f"Wrote {output}, whose Makefile builds lib{name}.a. It needs {sizes}.")
