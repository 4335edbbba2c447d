"""Batches that have only shapes, for the commands that need no data."""

import re
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import typer

from benday.base.errors import InputError, suggest
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, INT64, Array, DType, Shape
from benday.models.model import Model
from benday.runtime.compiling.probing import types_in
from benday.training.losses.built_in import ClassLoss, Loss

Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=8x128", help="An input's shape. Others with the same axes follow it."),
]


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
        shape = tuple(map(int, re.findall(r"\d+", extents)))
        if given.setdefault(name, shape) != shape:
            raise InputError(f"--shape gives {name!r} two shapes. Choose one.")
    symbols = {
        d: n for name, shape in given.items() for d, n in zip(inputs[name].shape or (), shape, strict=False) if d
    }
    for name, signature in inputs.items():
        if name not in given:
            if signature.shape is None or any(not isinstance(d, int) and d not in symbols for d in signature.shape):
                raise InputError(f"The input {name!r} is {signature}. Give its size, as in --shape {name}=8x128.")
            given[name] = tuple(d if isinstance(d, int) else symbols[d or ""] for d in signature.shape)
    return {name: _zeros(shape, inputs[name].dtype or FLOAT32) for name, shape in given.items()}


def stand_in_labels(model: Model, loss: Loss | str, batch: dict[str, Array]) -> dict[str, Array]:
    if not isinstance(loss, Loss):
        return {}
    shape, dtype = types_in(model, batch, [loss.tensor])[loss.tensor]
    return {"labels": _zeros(shape[:-1], INT64) if isinstance(loss, ClassLoss) else _zeros(shape, dtype)}
