"""From a model to a recipe and a weight store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benday.backends.backend import Backend
from benday.backends.store import StoreLayout, WeightStore
from benday.base.mapped import files_behind, require_unchanged
from benday.models.model import Model
from benday.ops.layers.convolution import weight_order
from benday.training.step_spec import Recipe


def recipe_for(model: Model, also_weights: Iterable[str] = (), **settings: Any) -> Recipe:
    """It keeps the model's skeleton and constants alone, so dropping the `Model` frees the weights that train."""
    frozen = (*model.frozen_weight_names, *sorted(model.low_precision_names))
    names = dict.fromkeys((*model.parameter_names, *also_weights, *frozen))
    types = {name: model.type_of(name) for name in names}
    ranks = {name: len(types[name].shape) for name in sorted(model.filter_names) if name in types}
    orders = {name: weight_order(rank) for name, rank in ranks.items() if rank > 2}
    stored_as = {name: model.arrays[name].dtype for name in names if name in model.low_precision_names}
    if settings.get("ranks", 1) > 1:
        settings["use_order"] = tuple(model.in_order_of_use(names))
    settings |= {"outputs": tuple(model.outputs), "tensor_names": tuple(model.tensor_names)}
    adapter_names = (*model.adapter_scales, *model.trainable_tokens)
    return Recipe(model.network(types), types, orders, stored_as, adapter_names=adapter_names, **settings)


def store_for(recipe: Recipe, model: Model, backend: Backend, offload: Path | None = None) -> WeightStore:
    require_unchanged(files := files_behind(model.arrays.values()))
    layout = StoreLayout.of(recipe, backend.target.alignment)
    store = WeightStore(backend.open(), layout, recipe.network.constants, offload)
    keys = [("weight", name) for name in recipe.weights]
    # All at once is faster, but has the whole file in memory beside its copy.
    for some in [[key] for key in keys] if recipe.shards_weights or recipe.offloads else [keys]:
        store.write_all({key: recipe.own_part(key, model.arrays[key[1]]) for key in some})
        require_unchanged(files)
        for each in files:
            each.give_back_pages()
    return store
