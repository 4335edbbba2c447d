"""Modules, and the containers that hold them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.ir.arrays import as_numbers
from benday.ir.types import Array
from benday.nn.context import calling_line, current_trace
from benday.nn.parameter import Buffer, Parameter, StoredTensor
from benday.nn.tensor import Tensor, as_tensor

_Stored = TypeVar("_Stored", bound=StoredTensor)
#: A child of this name adds nothing to the names of its parameters, so a wrapper can keep those of what it wraps.
UNNAMED = ""


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` has passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


class Module:
    """A layer or a model. Assign its parameters and submodules in `__init__`, and compute in `forward`."""

    forward: Callable[..., Any]
    _training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not hasattr(self, "forward"):
            raise ModelError(f"{calling_line()}: {type(self).__name__} has no forward method. Define one.")
        args = tuple(as_tensor(argument) if isinstance(argument, np.ndarray) else argument for argument in args)
        context = current_trace.get()
        if context is None or id(self) not in context.module_names:
            return self.forward(*args, **kwargs)  # type: ignore[no-any-return]
        outer_scope, context.scope = context.scope, context.module_names[id(self)]
        try:
            result: Tensor = self.forward(*args, **kwargs)
            if context.scope != outer_scope:
                context.module_outputs.setdefault(context.scope, result)
            return result
        finally:
            context.scope = outer_scope

    def __setattr__(self, name: str, value: Any) -> None:
        old, context = vars(self).get(name), current_trace.get()
        if context and isinstance(old, StoredTensor):
            raise ModelError(f"{calling_line()}: forward cannot assign to the parameter or buffer {name!r}.")
        if context:  # each trace must find the module as it was
            context.saved_attributes.setdefault(id(self), (self, dict(vars(self))))
        if isinstance(old, StoredTensor) and not isinstance(value, StoredTensor | None):
            if isinstance(old, Parameter):
                raise InputError(f"{calling_line()}: {name!r} is a parameter. Assign a Parameter, or None.")
            value = Buffer(value)
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()]
        shapes = [f"{name}={list(value.shape)}" for name, value in vars(self).items() if isinstance(value, Parameter)]
        children = "".join(f"\n  {line}" for line in lines) + "\n" if lines else ""
        return f"{type(self).__name__}({', '.join(shapes)}{children})"

    # Mode

    @property
    def training(self) -> bool:
        """Whether dropout is on. It is while a training step is traced, unless `eval` has been called."""
        context = current_trace.get()
        return self._training and (context is None or context.is_training)

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module._training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    # The tree

    def add_module(self, name: str, module: Module | None) -> None:
        setattr(self, name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        buffer = tensor if isinstance(tensor, Buffer | None) else Buffer(tensor)
        if buffer is not None:
            buffer.persistent = persistent
        setattr(self, name, buffer)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return iter([(name, value) for name, value in vars(self).items() if isinstance(value, Module)])

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        """Yield this module and all below it, each before its children."""
        seen: set[int] = set()
        pending: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]  # each with the modules above it
        while pending:
            name, module, above = pending.pop()
            if id(module) not in (seen if remove_duplicate else above):
                seen.add(id(module))
                yield name, module
                for child_name, child in reversed(list(module.named_children())):
                    pending.append((join_names(name, child_name), child, (*above, id(module))))

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> Module:
        for name, module in self.named_modules(remove_duplicate=False):
            if name == target:
                return module
        raise InputError(f"{type(self).__name__} has no submodule {target!r}.")

    def apply(self, fn: Callable[[Module], object]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def named_tensors(self, kind: type[_Stored], remove_duplicate: bool = True) -> Iterator[tuple[str, _Stored]]:
        """Yield the parameters or buffers of the whole tree. A tied one has its first name, or else all of them."""
        seen: set[int] = set()
        for prefix, module in self.named_modules(remove_duplicate=remove_duplicate):
            own = [(name, value) for name, value in vars(module).items() if isinstance(value, kind)]
            for name, tensor in sorted(own, key=lambda item: isinstance(item[1], Buffer)):
                if not remove_duplicate or id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield join_names(prefix, name), tensor

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Parameter]]:
        return self.named_tensors(Parameter, remove_duplicate)

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self, remove_duplicate: bool = True) -> Iterator[tuple[str, Buffer]]:
        return self.named_tensors(Buffer, remove_duplicate)

    def buffers(self) -> Iterator[Buffer]:
        return (buffer for _, buffer in self.named_buffers())

    # Weights

    def _state(self) -> dict[str, StoredTensor]:
        tensors = self.named_tensors(StoredTensor, remove_duplicate=False)
        return {name: tensor for name, tensor in tensors if not isinstance(tensor, Buffer) or tensor.persistent}

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of each parameter and buffer, under the names that PyTorch would give them."""
        return {name: tensor.values.astype(tensor.dtype) for name, tensor in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy in arrays by name. A tied weight needs only one of its names. If it raises, nothing has changed."""
        state = self._state()
        arrays = {name: as_numbers(name, state_dict[name]) for name in state if name in state_dict}
        loaded = {id(state[name]) for name in arrays}
        missing = [name for name in state if id(state[name]) not in loaded and not name.endswith("num_batches_tracked")]
        keys = IncompatibleKeys(missing, [name for name in state_dict if name not in state])
        if strict and any(keys):
            problems = [
                f"{verb} {names[:5]}" for verb, names in zip(("lacks", "has the unknown"), keys, strict=True) if names
            ]
            raise InputError(f"The state dict {' and '.join(problems)}. Rename its keys, or pass strict=False.")
        for name, array in arrays.items():
            if array.shape != state[name].shape:
                raise InputError(
                    f"{name!r} has the shape {list(state[name].shape)} in the module, and {list(array.shape)} in the "
                    "state dict. Check that the two belong together."
                )
        for name, array in arrays.items():
            state[name].copy_(array)
        return keys


_Module = TypeVar("_Module", bound=Module)


def copy_module(module: _Module, arrays: Mapping[str, Array] | None = None) -> _Module:
    """Return a copy of the tree that shares no module or parameter with it. Its values are `arrays`, or else none."""
    memo: dict[int, Any] = {}
    for name, tensor in module.named_tensors(StoredTensor):
        memo[id(tensor)] = copy.copy(tensor).share(arrays.get(name) if arrays else None)
    return copy.deepcopy(module, memo)


def replace_modules(root: Module, replacement: Callable[[str, Module], Module | None]) -> None:
    """Put `replacement(name, module)` in the place of each module below `root`, unless that is None."""
    replaced: dict[int, Module | None] = {}

    def walk(prefix: str, parent: Module) -> None:
        for attribute, child in parent.named_children():
            name = join_names(prefix, attribute)
            if id(child) not in replaced:
                replaced[id(child)] = replacement(name, child)
                if replaced[id(child)] is None:
                    walk(name, child)
            if (new := replaced[id(child)]) is not None:
                parent.add_module(attribute, new)

    walk("", root)


class Wrapper(Module):
    """A module that adds something to `base_layer`, whose parameters keep their names."""

    def __init__(self, base_layer: Module) -> None:
        self.add_module(UNNAMED, base_layer)

    @property
    def base_layer(self) -> Module:
        return vars(self)[UNNAMED]  # type: ignore[no-any-return]

    @base_layer.setter
    def base_layer(self, layer: Module) -> None:
        self.add_module(UNNAMED, layer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or UNNAMED not in vars(self):
            raise AttributeError(name)
        return getattr(self.base_layer, name)


def unwrapped(module: Module) -> Module:
    """Return the layer inside any wrappers."""
    while isinstance(module, Wrapper):
        module = module.base_layer
    return module


class ModuleList(Module):
    """A list of modules, whose parameters belong to the model."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def append(self, module: Module) -> Self:
        if not isinstance(module, Module):
            raise InputError(f"{calling_line()}: {type(self).__name__} holds modules, not {type(module).__name__}.")
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return sum(isinstance(value, Module) for value in vars(self).values())

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        if not isinstance(chosen, list):
            return chosen
        return Sequential(*chosen) if isinstance(self, Sequential) else ModuleList(chosen)

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module([name for name, _ in self.named_children()][index], module)


class Sequential(ModuleList):
    """Calls its modules in turn. They are given one by one, or as a dict by name."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                vars(self).update(module)
            else:
                self.append(module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """Modules by name, whose parameters belong to the model."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        for name, module in dict(modules or {}).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Module:
        return dict(self.named_children())[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.named_children())

    def __len__(self) -> int:
        return len(list(self.children()))

    keys, values, items = __iter__, Module.children, Module.named_children
