"""`benday plan`"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import ArrayLike

from benday.api import runner
from benday.api.learner import Learner
from benday.api.probing import types_in
from benday.api.settings import TrainerSettings
from benday.base.errors import InputError, suggest
from benday.base.files import check_writable
from benday.cli import options
from benday.cli.groups import StepOptions
from benday.cli.terminal import print_json, print_text
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, INT64, Array, DType, Shape, is_float
from benday.models.model import Model, document_of, load
from benday.models.model import lora as with_lora
from benday.report.plan import Plan
from benday.tasks.named_losses import loss_named
from benday.training.losses import ClassLoss, Loss

SLOWEST_SHOWN = 25

Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=8x128", help="An input's shape. Others with the same axes follow it."),
]


def plan(
    *,
    model_path: options.ModelArgument,
    shapes: Shapes = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one page.")] = None,
    explain: Annotated[list[str] | None, typer.Option(metavar="TENSOR", help="Say what became of a tensor.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Run it on made-up data, and time each kernel.")] = False,
    inference: Annotated[bool, typer.Option("--inference", help="Plan a run, not a training step.")] = False,
    step: StepOptions,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Show the memory that a training step needs, without running it."""
    if html:
        check_writable(html)
    model, arguments = load(model_path, repair=repair), step.for_trainer()
    model = with_lora(model, rank=step.lora, targets=step.lora_targets or None) if step.lora else model
    batch = stand_in_batch(model.inputs, shapes or [])
    coefficients: ArrayLike = ()
    if inference:
        engine, request = runner.inference(model, step.outputs or None, arguments["patterns"], step.threads)
    else:
        loss = loss_named(step.loss or "cross-entropy", document_of(model))
        learner = Learner(model, loss, step.optimizer(), TrainerSettings(**arguments))
        engine, request, coefficients = learner.engine, learner.step_request, learner.coefficients()
        batch = _labels(model, loss, batch) | batch
    result = engine.plan(request, batch)
    timed = _timed_kernels(result, engine.profile(request, _made_up(batch), coefficients)) if profile else []
    explanations = {name: result.explain(name) for name in explain or ()}
    if html:
        result.save_html(html)
    if as_json:
        print_json(
            result.to_json()
            | ({"profile": timed} if profile else {})
            | ({"explanations": explanations} if explanations else {})
        )
    else:
        print_text("\n\n".join([str(result), *explanations.values(), *([_profile_table(timed)] if profile else [])]))


def _made_up(batch: dict[str, Array]) -> dict[str, Array]:
    """Ones attend to every token and are valid as ids. Zero is the one label that is always valid."""
    random = np.random.default_rng(0)
    return {
        name: array
        if name == "labels"
        else random.random(array.shape)
        if is_float(array.dtype)
        else np.ones_like(array)
        for name, array in batch.items()
    }


def _timed_kernels(plan: Plan, seconds: Array) -> list[dict[str, Any]]:
    kernels = [each | {"number": number} for number, each in enumerate(plan.to_json()["kernels"]) if each["tasks"]]
    return [kernel | {"seconds": float(each)} for kernel, each in zip(kernels, seconds, strict=True)]


def _profile_table(timed: list[dict[str, Any]]) -> str:
    total = sum(each["seconds"] for each in timed)
    lines = [f"{total * 1e3:.3f} ms in {len(timed)} kernels. The slowest (--json has all):"]
    for each in sorted(timed, key=lambda each: -each["seconds"])[:SLOWEST_SHOWN]:
        share = f"{each['seconds'] * 1e3:9.3f} ms {each['seconds'] / total:6.1%}"
        lines.append(f"{share}  {each['number']:5}  {each['phase']:8}  {' + '.join(each['ops'])}  {each['name']}")
    return "\n".join(lines)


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
    shape, dtype = types_in(document_of(model), batch, [loss.tensor])[loss.tensor]
    return {"labels": _zeros(shape[:-1], INT64) if isinstance(loss, ClassLoss) else _zeros(shape, dtype)}
