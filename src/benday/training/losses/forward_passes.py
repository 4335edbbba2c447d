"""The model and the batch that an objective is handed. Calling the model emits a forward pass into the step's graph."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from benday.base.errors import InputError, suggest
from benday.ir.graph import Graph
from benday.ir.graph import Tensor as IrTensor
from benday.ir.network import Lookup, Mode, ValuesNeededError
from benday.ir.types import UINT64, DType, is_float
from benday.nn.context import calling_line
from benday.nn.tensor import Tensor, as_tensor
from benday.nn.tracing.eager import EagerEmitter, Emitted
from benday.ops.arrays.random import derive_key
from benday.ops.compose import cast, zeros_like
from benday.training.losses.objectives import Tensors
from benday.training.step_spec import StepSpec


class MissingArrayError(InputError):
    """An objective reads an array that the batch lacks."""


class GraphInputs(Mapping[str, Tensor]):
    """Inputs of the graph by name. Only those that are read are fed."""

    def __init__(self, names: Collection[str], outer: Lookup, owner: str) -> None:
        self._names, self._outer, self._owner = names, outer, owner
        self._tensors: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            advice = suggest(str(name), self._names)
            raise MissingArrayError(f"{calling_line()}: the loss reads {name!r}, which {self._owner} lacks. {advice}")
        if name not in self._tensors:
            self._tensors[name] = Emitted(self._outer(name))
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def __or__(self, others: Tensors) -> dict[str, Tensor]:
        return {**self, **others}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class ForwardPasses:
    """The `ModelInLoss` of one micro-batch.

    The main pass is the first on the batch as it is. It is the one whose tensors `outputs=` and `wrt=` name.
    """

    def __init__(
        self,
        step_spec: StepSpec,
        graph: Graph,
        mode: Mode,
        outer: Lookup,
        key: Callable[[], IrTensor],
        batch_names: Collection[str],
        wanted: Sequence[str],
    ) -> None:
        """`wanted` names the tensors that the main pass must compute beside those that the objective asks for."""
        self._step_spec, self._graph, self._mode, self._outer, self._key = step_spec, graph, mode, outer, key
        self._wanted, self._key_numbers = wanted, itertools.count(1)
        self._main: Lookup | None = None
        self._emitter = EagerEmitter(graph, mode, lambda: self._numbered_key(next(self._key_numbers)))
        self.batch = GraphInputs(batch_names, outer, "the batch")
        self.parameters = GraphInputs(step_spec.weights, outer, "the model")
        self.tensor_names = step_spec.tensor_names
        self.training = mode.purpose == "train"
        #: The type of the first floats that the objective got from the model.
        self.scored_dtype: DType | None = None

    def emit(self, tensor: Tensor) -> IrTensor:
        """Add a tensor that the objective has computed to the graph."""
        with self._graph.scoped(name="loss"):
            return self._emitter.emit(tensor)

    def main(self, also_wanted: Sequence[str] = ()) -> Lookup:
        """Return the tensors of the main pass by name, and emit it if the objective has not."""
        if self._main is None:
            wanted = list(dict.fromkeys([*self._wanted, *also_wanted]))
            self._main = self._forward(wanted, self._mode, {}, self._key)
        return self._main

    def __call__(
        self,
        batch: Tensors,
        *,
        outputs: str | Sequence[str] | None = None,
        adapters: bool = True,
        training: bool | None = None,
    ) -> Any:
        if not isinstance(batch, Mapping):
            raise InputError(f"{calling_line()}: the model takes a dict from the names of its inputs to tensors.")
        names = [outputs] if isinstance(outputs, str) else list(self._step_spec.outputs if outputs is None else outputs)
        for name in names:
            if name not in self.tensor_names:
                advice = suggest(str(name), self.tensor_names)
                raise InputError(f"{calling_line()}: the model has no tensor {name!r}. {advice}")
        replaced = self._other_inputs(batch) | ({} if adapters else self._zeroed_adapters())
        has_own_mode = training is not None and training != self.training
        if self._main is None and not replaced and not has_own_mode:
            found = self.main(names)
        else:
            mode = replace(self._mode, purpose="train" if training else "evaluate") if has_own_mode else self._mode
            # The packed row was measured for the batch's own rows, and dropout would set their prefixes apart.
            loses_sharing = mode.shares_prefixes and ("input_ids" in replaced or (has_own_mode and training))
            mode = replace(mode, packed_length=0) if "attention_mask" in replaced or loses_sharing else mode
            number = next(self._key_numbers)
            found = self._forward(names, mode, replaced, lambda: self._numbered_key(number))
        tensors = {name: Emitted(found(name)) for name in names}
        if self.scored_dtype is None:
            self.scored_dtype = next((x.dtype for x in tensors.values() if is_float(x.dtype)), None)
        return tensors[names[0]] if isinstance(outputs, str) or (outputs is None and len(names) == 1) else tensors

    def _numbered_key(self, number: int) -> IrTensor:
        """Return a random key that is not among those which the main pass derives."""
        return derive_key(self._key(), self._graph.constant(2**62 + number, UINT64))

    def _other_inputs(self, given: Tensors) -> dict[str, IrTensor | None]:
        """Return the model's inputs that are not the batch's own arrays, with None for those that are left out."""
        others: dict[str, IrTensor | None] = {}
        for name, signature in () if given is self.batch else self._step_spec.network.inputs.items():
            if name not in given:
                if name in self.batch:
                    others[name] = None
            elif name not in self.batch or given[name] is not self.batch[name]:
                tensor = as_tensor(given[name])
                dtype = tensor.dtype if signature.dtype is None else signature.dtype
                shape = tensor.shape if signature.shape is None else signature.shape
                has_shape = len(shape) == tensor.ndim and all(
                    size == own for size, own in zip(shape, tensor.shape, strict=True) if isinstance(size, int)
                )
                if not has_shape or (is_float(tensor.dtype) and not is_float(dtype)):
                    raise InputError(
                        f"{calling_line()}: the input {name!r} is {tensor.describe()}, but the model takes {signature}."
                    )
                others[name] = cast(self.emit(tensor), dtype)
        return others

    def _zeroed_adapters(self) -> dict[str, IrTensor]:
        if not self._step_spec.adapter_names:
            raise InputError(
                f"{calling_line()}: the model has no adapters to switch off, so this would be the model in training. "
                "Give it some with benday.lora, or put a reference model's scores into the batch."
            )
        return {name: zeros_like(self._outer(name)) for name in self._step_spec.adapter_names}

    def _forward(
        self, wanted: Sequence[str], mode: Mode, replaced: Mapping[str, IrTensor | None], key: Callable[[], IrTensor]
    ) -> Lookup:
        step_spec, line = self._step_spec, calling_line()
        given = {**self._mode.statistics, **replaced}  # running statistics go on from an earlier pass
        outside_rows = {*step_spec.outputs, *step_spec.weights, *dict(step_spec.auxiliary_losses)}
        if not set(wanted) <= outside_rows:  # inner tensors would be in the packed row
            mode = replace(mode, packed_length=0)

        def outer(name: str) -> IrTensor:
            if tensor := given.get(name):
                return tensor
            is_known = any(
                name in names
                for names in (self.batch, step_spec.weights, step_spec.kv_cache, step_spec.network.constants)
            )
            if name in given or (name in step_spec.network.inputs and not is_known):
                raise MissingArrayError(f"The loss calls the model without its input {name!r}. Add an array for it.")
            return self._outer(name)

        try:
            return step_spec.network.forward(self._graph, wanted, mode, outer, key)
        except ValuesNeededError as needed:
            for name in needed.names & replaced.keys():
                raise InputError(f"{line}: the values of {name!r} decide a shape, so pass the batch's own.") from None
            raise
