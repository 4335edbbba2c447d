"""From a document to a recipe and a weight store."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from benday.backends.backend import Backend
from benday.backends.store import StoreLayout, WeightStore
from benday.base.mapped import files_behind, require_unchanged
from benday.formats.onnx.document import Document
from benday.importer.network import OnnxNetwork
from benday.models.labels import with_numbered_texts
from benday.models.lora import base_names
from benday.models.quantizing import table_names
from benday.ops.convolution import weight_order
from benday.training.recipe import Recipe


def recipe_for(document: Document, also_weights: Iterable[str] = (), **settings: Any) -> Recipe:
    """It keeps the model's skeleton and constants alone, so dropping the `Model` frees the weights that train."""
    frozen = (*base_names(document), *sorted(document.narrow), *sorted(table_names(document)))
    names = dict.fromkeys((*document.parameter_names, *also_weights, *frozen))
    types = {name: document.type_of(name) for name in names}
    ranks = {name: len(types[name].shape) for name in sorted(document.filter_names) if name in types}
    orders = {name: weight_order(rank) for name, rank in ranks.items() if rank > 2}
    stored_as = {name: document.arrays[name].dtype for name in names if name in document.narrow}
    if settings.get("ranks", 1) > 1:
        settings["use_order"] = _in_order_of_use(document, names)
    return Recipe(
        OnnxNetwork(with_numbered_texts(document.without_arrays(types))), types, orders, stored_as, **settings
    )


def _in_order_of_use(document: Document, names: Collection[str]) -> tuple[str, ...]:
    read = (name for node in document.all_nodes for name in node.inputs if name in names)
    return tuple(dict.fromkeys((*read, *names)))


def store_for(recipe: Recipe, document: Document, backend: Backend, offload: Path | None = None) -> WeightStore:
    require_unchanged(files := files_behind(document.arrays.values()))
    layout = StoreLayout.of(recipe, backend.target.alignment)
    store = WeightStore(backend.open(), layout, recipe.network.constants, offload)
    keys = [("weight", name) for name in recipe.weights]
    # All at once is faster, but has the whole file in memory beside its copy.
    for some in [[key] for key in keys] if recipe.shards_weights or recipe.offloads else [keys]:
        store.write_all({key: recipe.own_part(key, document.arrays[key[1]]) for key in some})
        require_unchanged(files)
        for each in files:
            each.give_back_pages()
    return store
