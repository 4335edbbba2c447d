"""What a batch decides about a graph: its types, and the inputs whose values are part of the compile."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from benday.ir.arrays import converted
from benday.ir.network import CACHE_SWITCH, ValuesNeededError
from benday.ir.types import Array, Type
from benday.models.model import Model
from benday.runtime.batches import check_present, check_shapes
from benday.runtime.compiling.step_specs import step_spec_for
from benday.training.step import build_program
from benday.training.step_spec import EntryPoint

_Built = TypeVar("_Built")


def types_in(model: Model, batch: Mapping[str, Array], names: Sequence[str]) -> dict[str, Type]:
    """Return the types that a batch gives some tensors. It compiles nothing, and copies no weight."""
    step_spec, entry_point = step_spec_for(model), EntryPoint("evaluate", tuple(names))
    arrays = {
        name: converted(name, batch[name], signature.dtype) for name, signature in model.inputs.items() if name in batch
    }
    check_present(arrays, model.sources_of(names).intersection(model.inputs))
    check_shapes(arrays, model.inputs)
    build = partial(build_program, step_spec, entry_point, types_of(arrays))
    program = with_static_arguments(build, arrays, {CACHE_SWITCH})
    return {name: tensor.type for name, tensor in zip(program.results, program.graph.outputs, strict=False)}


def types_of(arrays: Mapping[str, Array]) -> dict[str, Type]:
    return {name: Type(array.shape, array.dtype) for name, array in arrays.items()}


def with_static_arguments(
    build: Callable[[dict[str, Array]], _Built], arrays: Mapping[str, Array], static_arguments: set[str]
) -> _Built:
    """Build with the values of the static arguments, and add to those any input that turns out to decide a shape."""
    while True:
        try:
            return build({name: arrays[name].copy() for name in arrays if name in static_arguments})
        except ValuesNeededError as needed:
            assert not needed.names <= static_arguments
            static_arguments |= needed.names
