"""`benday.trace`: from a module that a user has written to a `Model`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from benday.base.errors import InputError
from benday.ir.network import Dimension, Signature
from benday.ir.types import SUPPORTED
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.modules.traced import TracedModule
from benday.nn import Module


def trace(module: Module, inputs: Mapping[str, tuple[DTypeLike, Sequence[Dimension]]]) -> Model:
    """Return a `Model` of the module, with the weights that it has now.

    `inputs` maps each argument of `forward` to `(dtype, shape)`, with strings for free axes. A tensor that `forward`
    returns is the output `logits`, and a dict names several.
    """
    if not isinstance(module, Module):
        raise InputError(f"trace takes a benday.nn.Module, not {type(module).__name__}. Import nn from benday.")
    if not isinstance(inputs, Mapping):
        raise InputError("inputs must be a dict, such as {'x': (np.float32, ['batch', 784])}.")
    signatures = {name: _checked_signature(name, given) for name, given in inputs.items()}
    if hasattr(module, "forward"):
        try:
            inspect.signature(module.forward).bind(**signatures)
        except TypeError as error:
            raise InputError(
                f"{type(module).__name__}.forward{inspect.signature(module.forward)} cannot take the inputs "
                f"{list(inputs)}: {error}. Name each input as its argument is named."
            ) from None
    return ModuleModel(TracedModule(module, signatures)).with_module(module)


def _checked_signature(name: str, given: Any) -> Signature:
    try:
        dtype, shape = given
        sizes = tuple(size if isinstance(size, str | None) else size.__index__() for size in shape)
        is_sound = not isinstance(shape, str) and dtype is not None and np.dtype(dtype) in SUPPORTED
    except (TypeError, ValueError, AttributeError):
        is_sound = False
    if not is_sound or any(isinstance(size, int) and size < 1 for size in sizes):
        raise InputError(
            f"The input {name!r} is {given!r:.80}. Give a NumPy dtype and a shape, with a string for each free axis, "
            "such as (np.float32, ['batch', 784])."
        )
    return Signature(np.dtype(dtype), sizes)
