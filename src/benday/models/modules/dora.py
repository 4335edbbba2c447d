"""Cheaper forms of a model with DoRA, for when its weights stay as they are and so do their norms."""

from dataclasses import replace

from benday.ir.types import Array
from benday.models.adapters import ArrayOf
from benday.models.modules.layers import LinearModule, adapted_layers, dora_modules
from benday.models.modules.model import ModuleModel
from benday.nn import Module
from benday.nn.adapters.lora import MAGNITUDES, DoraLinear, LoraLinear
from benday.nn.module import copy_module, join_names, replace_modules


def fixed_gains(model: ModuleModel) -> dict[str, Array]:
    """Return each layer's magnitudes over its norms, by the name of the magnitudes. A tied layer is left out."""
    if not model.magnitude_names:
        return {}
    weights = model.merged_weights(model.arrays.__getitem__)
    layers = (layer for layer in adapted_layers(model.traced) if not layer.is_shared)
    return {join_names(layer.name, MAGNITUDES): weights.dora_gains(layer) for layer in layers}


def with_fixed_gains(model: ModuleModel) -> ModuleModel:
    """Return a model for inference that has `fixed_gains` in the place of its magnitudes."""
    if not (gains := fixed_gains(model)):
        return model
    module = copy_module(model.traced.module)
    for name, adapter in dora_modules(module).items():
        adapter.holds_gains = join_names(name, MAGNITUDES) in gains
    return replace(model.with_arrays(model.arrays | gains), traced=replace(model.traced, module=module))


def as_plain_lora(model: ModuleModel, array_of: ArrayOf) -> tuple[ModuleModel, ArrayOf]:
    """Return plain LoRA on a base whose outputs are scaled, and a function for its weights. A tied layer keeps DoRA."""
    if not model.magnitude_names:
        return model, array_of
    layers = {layer.name: layer for layer in adapted_layers(model.traced) if not layer.is_shared}
    weights = model.merged_weights(array_of)

    scaled: dict[str, tuple[LinearModule, bool]] = {}  # each with whether its outputs are its rows
    for name, layer in layers.items():
        scaled[join_names(name, "lora_B")] = layer, False
        if layer.is_stored_plainly:
            scaled[layer.weight] = layer, layer.is_transposed
        else:
            scaled[join_names(name, "weight.scales")] = layer, True

    def scaled_array_of(name: str) -> Array:
        if name not in scaled:
            return array_of(name)
        layer, has_outputs_as_rows = scaled[name]
        gains = weights.dora_gains(layer)
        return array_of(name) * (gains[:, None] if has_outputs_as_rows else gains)

    def plain(name: str, module: Module) -> Module | None:
        if name not in layers or not isinstance(module, DoraLinear):
            return None
        down, up = (array_of(join_names(name, f"lora_{side}")) for side in "AB")
        return LoraLinear(module.base_layer, down, up, module.scale, module.dropout)

    module = copy_module(model.traced.module)
    replace_modules(module, plain)
    gone = {join_names(name, MAGNITUDES) for name in layers}
    roles = {name: role for name, role in model.roles.items() if name not in gone}
    return replace(
        model.without_arrays(gone), traced=replace(model.traced, module=module), _roles=roles
    ), scaled_array_of
