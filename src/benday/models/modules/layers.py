"""A module tree's linear layers, and the changes that replace them: LoRA, quantization and trainable tokens."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from benday.base.errors import ModelError
from benday.ir.types import FLOAT32
from benday.models.adapters import VOCABULARY, Factors, LinearLayer, Quantized, TokenRows
from benday.models.modules.traced import TracedModule
from benday.nn import Embedding, Linear, Module, Parameter
from benday.nn.adapters.lora import LoraLinear
from benday.nn.adapters.quantized import QuantizedLinear
from benday.nn.adapters.trainable_tokens import TrainableTokens
from benday.nn.module import Wrapper, join_names, replace_modules, unwrapped
from benday.nn.parameter import StoredTensor
from benday.nn.value import Value, ancestors


@dataclass
class LinearModule(LinearLayer):
    """A linear layer of a module tree, with its place in the trace."""

    name: str
    products: list[Value]  # that the layer makes with its weight
    is_shared: bool  # something else reads its weight too, as an embedding does that of a tied head


def is_linear(module: Module) -> bool:
    """Return whether it is a linear layer. A subclass with a `forward` of its own may compute anything."""
    return type(module).forward is Linear.forward if isinstance(module, Linear) else isinstance(module, QuantizedLinear)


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
            shape = module.in_features, module.out_features
            is_plain = isinstance(module, Linear) and not module.weight.encoding
            is_shared = len(products) < len(readers)
            layers.append(
                LinearModule(weight, not module.fan_in_fan_out, shape, FLOAT32, is_plain, name, products, is_shared)
            )
    positions = {id(value): n for n, value in enumerate([*traced.training.values, *traced.inference.values])}
    return sorted(layers, key=lambda layer: positions[id(layer.products[0])])


def usual_layers(layers: list[LinearModule], head: Collection[str]) -> list[LinearModule]:
    """Return all but those whose weight is shared or in `head`, and a last one that scores the vocabulary."""
    inner = {id(value) for value in ancestors(product.inputs[0] for layer in layers for product in layer.products)}
    return [
        layer
        for layer in layers
        if not layer.is_shared and layer.weight not in head
        if layer.shape[1] < VOCABULARY or id(layer.products[0]) in inner
    ]


def lora_modules(root: Module) -> Iterator[tuple[str, LoraLinear]]:
    """Yield each adapter with the name of its layer. Of several on one layer, the oldest comes first."""
    found = [(name, module) for name, module in root.named_modules() if isinstance(module, LoraLinear)]
    return iter(sorted(found, key=lambda item: int(item[1].suffix.lstrip("_") or 0)))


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
        _, down, up, scale = by_module.pop(name)
        if (down.shape, up.shape) != ((layer.in_features, len(up)), (len(up), layer.out_features)):
            raise ModelError(
                f"The adapter of {name!r} has the shapes {down.shape, up.shape}, and that layer has "
                f"{layer.in_features} inputs and {layer.out_features} outputs. Check its base."
            )
        return LoraLinear(module, down, up, scale, dropout)

    replace_modules(root, adapted)
    for name in by_module:
        raise ModelError(f"The adapter is for {name!r}, a linear layer that the model lacks. Check its base.")


def quantize_layers(root: Module, weights: Mapping[str, Quantized]) -> None:
    """Replace the linear layers with those names."""

    def quantized(name: str, module: Module) -> Module | None:
        return QuantizedLinear(module, weights[name].blocks) if isinstance(module, Linear) and name in weights else None

    replace_modules(root, quantized)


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
