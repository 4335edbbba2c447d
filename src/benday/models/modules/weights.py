"""The arrays of a module tree by name, and the role of each."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from benday.formats.onnx.graph import Role
from benday.ir.types import Array
from benday.models.modules.layers import dora_modules, lora_modules, quantized_modules, token_row_modules
from benday.models.modules.traced import TracedModule
from benday.nn import Linear, Module, Parameter
from benday.nn.adapters.lora import MAGNITUDES
from benday.nn.module import join_names
from benday.nn.parameter import StoredTensor


class Kind(Enum):
    """What an array is. The value is how `benday inspect` says that."""

    PARAMETER = "a parameter of the model"
    BUFFER = "a buffer"
    QUANTIZED = "a quantized weight"
    ADAPTER = "a LoRA adapter"
    TOKEN_ROWS = "the rows of a few tokens"


class ModuleWeights(NamedTuple):
    """A module tree's arrays by name, and what is known about each."""

    arrays: dict[str, Array]
    roles: dict[str, Role]
    low_precision_names: frozenset[str]


def kinds_of(root: Module) -> dict[str, Kind]:
    tensors = root.named_tensors(StoredTensor)
    kinds = {name: Kind.PARAMETER if isinstance(tensor, Parameter) else Kind.BUFFER for name, tensor in tensors}
    for name, quantized in quantized_modules(root).items():
        kinds |= {join_names(name, table): Kind.QUANTIZED for table in quantized.table_names}
    for name, adapter in lora_modules(root):
        kinds |= {join_names(name, f"lora_{side}{adapter.suffix}"): Kind.ADAPTER for side in "AB"}
    kinds |= {join_names(name, MAGNITUDES): Kind.ADAPTER for name in dora_modules(root)}
    return kinds | dict.fromkeys(token_row_modules(root), Kind.TOKEN_ROWS)


def weights_of(
    root: Module, traced: TracedModule, earlier_roles: Mapping[str, Role], why_frozen: str, is_pretrained: bool
) -> ModuleWeights:
    """Return the parameters, and the buffers that `forward` reads. `traced` is of the same tree.

    Adapters come last. A pretrained model's weights are in the order of the forward pass.
    """
    tensors, kinds = dict(root.named_tensors(StoredTensor)), kinds_of(root)
    positions = {name: position for position, name in enumerate(traced.leaf_names)}
    names = [name for name in tensors if kinds[name] is not Kind.BUFFER or name in positions or traced.branch]
    if is_pretrained:
        names.sort(key=lambda name: positions.get(name, len(positions)))
    names.sort(key=lambda name: (kinds[name] is Kind.TOKEN_ROWS, kinds[name] is Kind.ADAPTER))

    aliases, roles = _aliases(root, is_pretrained), {}
    for name in names:
        tensor, earlier, reason = tensors[name], earlier_roles.get(name), kinds[name].value
        trains = isinstance(tensor, Parameter) and tensor.requires_grad and not tensor.encoding
        if tensor.encoding:
            reason = f"quantized as {tensor.encoding.block_type}"
        elif isinstance(tensor, Parameter) and not trains:
            reason = earlier.reason if earlier and not earlier.trains else why_frozen
        roles[name] = Role(trains, reason, aliases.get(name, ()))
    arrays = {name: tensors[name].stored for name in names}
    floats = (name for name in names if not tensors[name].encoding)
    return ModuleWeights(arrays, roles, frozenset(name for name in floats if arrays[name].dtype != tensors[name].dtype))


def _aliases(root: Module, is_pretrained: bool) -> dict[str, tuple[str, ...]]:
    """Return the other names by which users may pick a weight: those that it is tied to, or had before quantizing.

    A pretrained model's embedding is not picked by the stacks that share it, so that one of those can be frozen.
    """
    linear_weights = {join_names(name, "weight") for name, module in root.named_modules() if isinstance(module, Linear)}
    first_names = {parameter.key: name for name, parameter in root.named_parameters()}
    aliases: dict[str, tuple[str, ...]] = {}
    for name, parameter in root.named_parameters(remove_duplicate=False):
        first = first_names[parameter.key]
        if name != first and (name in linear_weights or not is_pretrained):
            aliases[first] = (*aliases.get(first, ()), name)
    for name, quantized in quantized_modules(root).items():
        aliases[join_names(name, quantized.table_names[0])] = (join_names(name, "weight"),)
    return aliases
