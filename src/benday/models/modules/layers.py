"""A module tree's linear layers, and the changes that replace them: LoRA, quantization and trainable tokens."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from benday.base.errors import ModelError
from benday.base.options import option
from benday.ir.types import FLOAT32, Array
from benday.models.adapters import VOCABULARY, Factors, LinearLayer, Quantized, TokenRows, is_stack
from benday.models.modules.traced import TracedModule
from benday.nn import Embedding, Linear, Module, Parameter
from benday.nn.adapters.lora import DoraLinear, GroupedLoraLinear, LoraLinear
from benday.nn.adapters.quantized import QuantizedGroupedLinear, QuantizedLinear
from benday.nn.adapters.trainable_tokens import TrainableTokens
from benday.nn.layers.experts import GroupedLinear, Router
from benday.nn.layers.linear import KeptLinear
from benday.nn.module import Wrapper, join_names, replace_modules, unwrapped
from benday.nn.operations.indexing import IndexSelect
from benday.nn.operations.products import Linear as LinearProduct
from benday.nn.operations.products import MatMul
from benday.nn.operations.sizes import concrete
from benday.nn.parameter import StoredTensor
from benday.nn.value import Value, ancestors


@dataclass
class LinearModule(LinearLayer):
    """A linear layer of a module tree, with its place in the trace."""

    name: str
    products: list[Value]  # that the layer makes with its weight
    is_shared: bool  # something else reads its weight too, as an embedding does that of a tied head
    experts: int | None  # how many have their matrices in its weight. Its `shape` is that of one
    is_kept: bool

    @property
    def float_name(self) -> str:
        """The name that its weight has as floats, even if it is quantized."""
        return self.weight if self.is_stored_plainly else join_names(self.name, "weight")


def is_linear(module: Module) -> bool:
    """Return whether it is a linear layer. A subclass with a `forward` of its own may compute anything."""
    if isinstance(module, Linear):
        return type(module).forward in (Linear.forward, GroupedLinear.forward)
    return isinstance(module, QuantizedLinear)


def experts_in(layer: Module) -> int | None:
    """Return how many experts have their matrices in a linear layer, if it is one of a mixture."""
    return layer.experts if isinstance(layer, GroupedLinear | QuantizedGroupedLinear) else None


def linear_layers(traced: TracedModule) -> list[LinearModule]:
    """Return the linear layers that `forward` calls, in that order."""
    if traced.branch:
        raise ModelError(
            f"{traced.branch.line}: what forward computes depends on whether {traced.branch.text}, so Benday cannot "
            "tell which layers it uses. Give that axis a number in the inputs."
        )
    names = {tensor.key: name for name, tensor in traced.module.named_tensors(StoredTensor)}
    layers = []
    for name, module in traced.module.named_modules():
        if not isinstance(module, Linear | QuantizedLinear) or not is_linear(module):
            continue
        weight = names[module.weight.key] if isinstance(module, Linear) else join_names(name, module.table_names[0])
        readers = [*traced.training.readers.get(weight, ()), *traced.inference.readers.get(weight, ())]
        if products := [reader for reader in readers if reader.scope == name]:
            experts = experts_in(module)
            shape = module.in_features, module.out_features // (experts or 1)
            is_plain = isinstance(module, Linear) and not module.weight.encoding
            is_shared = len(products) < len(readers)
            layers.append(
                LinearModule(
                    weight,
                    not module.fan_in_fan_out,
                    shape,
                    FLOAT32,
                    is_plain,
                    name,
                    products,
                    is_shared,
                    experts,
                    isinstance(module, KeptLinear),
                )
            )
    positions = {id(value): n for n, value in enumerate([*traced.training.values, *traced.inference.values])}
    return sorted(layers, key=lambda layer: positions[id(layer.products[0])])


def inner_layers(layers: list[LinearModule]) -> list[LinearModule]:
    """Return those whose output reaches another one."""
    inner = {id(value) for value in ancestors(product.inputs[0] for layer in layers for product in layer.products)}
    return [layer for layer in layers if id(layer.products[0]) in inner]


def usual_layers(layers: list[LinearModule], head: Collection[str]) -> list[LinearModule]:
    """Return all but `KeptLinear`, those whose weight is shared or in `head`, and a last one over the vocabulary."""
    inner = {layer.name for layer in inner_layers(layers)}
    return [
        layer
        for layer in layers
        if not layer.is_shared and not layer.is_kept and layer.weight not in head
        if layer.shape[1] < VOCABULARY or layer.name in inner
    ]


def stacked_weights(traced: TracedModule) -> list[str]:
    """Return the parameters with three or more axes that a matrix product reads, whole or a matrix at a time."""
    trace, parameters, names = traced.training, dict(traced.module.named_parameters()), []
    for product in (value for value in trace.values if isinstance(value.operation, MatMul | LinearProduct)):
        for operand in product.inputs:
            while operand.operation and (operand.operation.is_view or isinstance(operand.operation, IndexSelect)):
                operand = operand.inputs[0]
            name = trace.leaf_names.get(id(operand), "")
            if name in parameters and is_stack(concrete(operand.shape)):
                names.append(name)
    return list(dict.fromkeys(names))


def lora_modules(root: Module) -> Iterator[tuple[str, LoraLinear]]:
    """Yield each adapter with the name of its layer. Of several on one layer, the oldest comes first."""
    found = [(name, module) for name, module in root.named_modules() if isinstance(module, LoraLinear)]
    return iter(sorted(found, key=lambda item: int(item[1].suffix.lstrip("_") or 0)))


def dora_modules(root: Module) -> dict[str, DoraLinear]:
    return {name: module for name, module in root.named_modules() if isinstance(module, DoraLinear)}


def adapted_layers(traced: TracedModule) -> list[LinearModule]:
    names = dict(lora_modules(traced.module))
    return [layer for layer in linear_layers(traced) if layer.name in names] if names else []


def quantized_modules(root: Module) -> dict[str, QuantizedLinear]:
    return {name: module for name, module in root.named_modules() if isinstance(module, QuantizedLinear)}


def add_adapters(root: Module, adapters: Iterable[Factors], dropout: float = 0) -> None:
    by_module = {adapter.module: adapter for adapter in adapters}

    def adapted(name: str, module: Module) -> Module | None:
        layer = unwrapped(module)
        if name not in by_module or not isinstance(layer, Linear | QuantizedLinear):
            return None
        factors, experts = by_module.pop(name), experts_in(layer)
        leading, inputs, outputs = (
            (experts,) if experts else (),
            layer.in_features,
            layer.out_features // (experts or 1),
        )
        shapes = factors.down.shape, factors.up.shape
        if shapes != ((*leading, inputs, factors.rank), (*leading, factors.rank, outputs)):
            raise ModelError(
                f"The adapter of {name!r} has the shapes {shapes}, and that layer has {inputs} inputs and {outputs} "
                "outputs. Check its base."
            )
        if factors.magnitudes is not None:
            _check_dora(name, module, factors.magnitudes)
            return DoraLinear(module, factors.down, factors.up, factors.magnitudes, factors.scale, dropout)
        return (GroupedLoraLinear if experts else LoraLinear)(module, factors.down, factors.up, factors.scale, dropout)

    replace_modules(root, adapted)
    for name in by_module:
        raise ModelError(f"The adapter is for {name!r}, a linear layer that the model lacks. Check its base.")


def _check_dora(name: str, layer: Module, magnitudes: Array) -> None:
    if not isinstance(layer, Linear | QuantizedLinear) or isinstance(layer, Router) or experts_in(layer):
        raise ModelError(
            f"DoRA cannot adapt {name!r}: like PEFT's, it is not for experts, routers or a head with trainable tokens. "
            f"Name the other layers, as in {option('lora_targets', '*attn*')}."
        )
    if magnitudes.shape != (layer.out_features,):
        raise ModelError(
            f"The adapter of {name!r} has {magnitudes.size} magnitudes, and that layer has {layer.out_features} "
            "outputs. Check its base."
        )


def quantize_layers(root: Module, weights: Mapping[str, Quantized]) -> None:
    """Replace the linear layers with those names."""

    def quantized(name: str, module: Module) -> Module | None:
        if name not in weights or not isinstance(module, Linear):
            return None
        blocks = weights[name].blocks
        return (
            QuantizedGroupedLinear(module, blocks)
            if isinstance(module, GroupedLinear)
            else QuantizedLinear(module, blocks)
        )

    replace_modules(root, quantized)


def dequantize_experts(root: Module) -> None:
    """Give each layer of quantized experts the place of one with a float weight, which has no values yet."""

    def in_floats(name: str, module: Module) -> Module | None:
        if not isinstance(module, QuantizedGroupedLinear):
            return None
        return GroupedLinear(module.experts, module.in_features, module.out_features // module.experts)

    replace_modules(root, in_floats)


def token_row_modules(root: Module) -> dict[str, tuple[str, TrainableTokens]]:
    """Return, by the name of each parameter with token rows, the name of its table and a layer that adds them."""
    found = [module for module in root.modules() if isinstance(module, TrainableTokens)]
    found = [module for module in found if not isinstance(unwrapped(module), QuantizedLinear)]  # a head, to generate
    names = {tensor.key: name for name, tensor in root.named_tensors(StoredTensor)} if found else {}
    return {names[module.token_rows.key]: (names[module.weight.key], module) for module in found}


def set_token_rows(root: Module, tables: Iterable[TokenRows]) -> None:
    """Make those rows trainable in each embedding and linear layer that has their table, and no others."""
    weights = dict(root.named_parameters())
    by_key = {weights[table].key: (tokens, Parameter(changes.astype(FLOAT32))) for table, tokens, changes in tables}

    def without_rows(module: Module) -> Module:
        if isinstance(module, TrainableTokens):
            return without_rows(module.base_layer)
        if isinstance(module, Wrapper):
            module.base_layer = without_rows(module.base_layer)
        return module

    def with_rows(name: str, module: Module) -> Module | None:
        layer = unwrapped(module)
        if not isinstance(layer, Embedding | Linear):
            return None
        module = without_rows(module)
        return TrainableTokens(module, *by_key[layer.weight.key]) if layer.weight.key in by_key else module

    replace_modules(root, with_rows)
