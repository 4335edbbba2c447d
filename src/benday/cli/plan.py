"""`benday plan`"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benday.cli import options
from benday.cli.terminal import print_json, print_text
from benday.errors import InputError, suggest
from benday.files import check_writable
from benday.ir.types import FLOAT32, INT64, Array, DType, Shape
from benday.onnx_io.model import Model, load
from benday.onnx_io.protos import Signature
from benday.patterns.selection import Patterns
from benday.runner import Runner
from benday.trainer import Trainer
from benday.training.losses import ClassLoss, Loss

Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=8x128", help="An input's shape. Others with the same axes follow it."),
]


def plan(
    model_path: options.ModelArgument,
    shapes: Shapes = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one page.")] = None,
    explain: Annotated[list[str] | None, typer.Option(metavar="TENSOR", help="Say what became of a tensor.")] = None,
    inference: Annotated[bool, typer.Option("--inference", help="Plan a run, not a training step.")] = False,
    optimizer_name: options.OptimizerName = "adamw",
    momentum: options.Momentum = None,
    loss_name: options.LossName = None,
    trainable: options.Trainable = None,
    frozen: options.Frozen = None,
    outputs: options.Outputs = None,
    micro_batches: options.MicroBatches = 1,
    clip_norm: options.ClipNorm = None,
    precision: options.Precision = options.PrecisionChoice.float32,
    loss_scale: options.LossScale = None,
    batch_norm: options.BatchNorm = options.BatchNormChoice.file,
    level: options.Level = options.LevelChoice.default,
    enable: options.Enable = None,
    disable: options.Disable = None,
    plugin: options.Plugin = None,
    threads: options.Threads = None,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Show the memory that a training step needs, without running it."""
    if html:
        check_writable(html)
    model, patterns = load(model_path, repair=repair), options.choose_patterns(level, enable, disable, plugin)
    batch = stand_in_batch(model.inputs, shapes or [])
    if inference:
        result = Runner(model, outputs=outputs or None, patterns=patterns, threads=threads).plan(batch)
    else:
        loss = options.choose_loss(loss_name or "cross-entropy", model)
        trainer = Trainer(
            model,
            loss,
            options.choose_optimizer(optimizer_name, momentum=momentum),
            trainable=trainable or None,
            frozen=frozen or (),
            outputs=outputs or (),
            patterns=patterns,
            threads=threads,
            micro_batches=micro_batches,
            clip_norm=clip_norm,
            precision=precision.value,
            loss_scale=options.choose_loss_scale(loss_scale),
            batch_norm=batch_norm.value,
        )
        result = trainer.plan(_labels(model, loss, batch) | batch)
    explanations = {name: result.explain(name) for name in explain or ()}
    if html:
        result.save_html(html)
    if as_json:
        print_json(result.to_json() | ({"explanations": explanations} if explanations else {}))
    else:
        print_text("\n\n".join([str(result), *explanations.values()]))


def _zeros(shape: Shape, dtype: DType) -> Array:
    try:
        return np.broadcast_to(np.zeros((), dtype), shape)
    except ValueError as error:
        raise InputError(f"The shape {list(shape)} is larger than any memory. Choose a smaller one.") from error


def stand_in_batch(inputs: Mapping[str, Signature], arguments: list[str]) -> dict[str, Array]:
    given: dict[str, Shape] = {}
    for argument in arguments:
        name, _, extents = argument.rpartition("=")
        if not re.fullmatch(r"\d+([x,]\d+)*|", extents.lower()) or not name:
            raise InputError(f"--shape is {argument!r}. Write it like input_ids=8x128.")
        if name not in inputs:
            raise InputError(f"--shape names {name!r}, which is not an input. {suggest(name, inputs)}")
        given[name] = tuple(map(int, re.findall(r"\d+", extents)))
    symbols = {
        d: n for name, shape in given.items() for d, n in zip(inputs[name].shape or (), shape, strict=False) if d
    }
    for name, signature in inputs.items():
        if name not in given:
            if signature.shape is None or any(not isinstance(d, int) and d not in symbols for d in signature.shape):
                raise InputError(f"The input {name!r} is {signature}. Give its size, as in --shape {name}=8x128.")
            given[name] = tuple(d if isinstance(d, int) else symbols[d or ""] for d in signature.shape)
    return {name: _zeros(shape, inputs[name].dtype or FLOAT32) for name, shape in given.items()}


def _labels(model: Model, loss: Loss | str, batch: dict[str, Array]) -> dict[str, Array]:
    if not isinstance(loss, Loss):
        return {}
    forward = Runner(model, outputs=[loss.tensor], patterns=Patterns("none")).plan(batch)
    shape, dtype = forward._find(loss.tensor)[1].type
    return {"labels": _zeros(shape[:-1], INT64) if isinstance(loss, ClassLoss) else _zeros(shape, dtype)}
