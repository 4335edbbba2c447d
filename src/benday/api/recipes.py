"""From a document to a recipe and a weight store."""

from collections.abc import Iterable
from typing import Any

from benday.backends.backend import Backend
from benday.backends.store import StoreLayout, WeightStore
from benday.base.mapped import files_behind, require_unchanged
from benday.formats.onnx.document import Document
from benday.importer.network import OnnxNetwork
from benday.models.labels import with_numbered_texts
from benday.models.lora import base_names
from benday.ops.convolution import weight_order
from benday.training.recipe import Recipe


def recipe_for(document: Document, also_weights: Iterable[str] = (), **settings: Any) -> Recipe:
    """It keeps the model's skeleton and constants alone, so dropping the `Model` frees the weights that train."""
    names = dict.fromkeys((*document.parameter_names, *also_weights, *base_names(document), *sorted(document.narrow)))
    types = {name: document.type_of(name) for name in names}
    ranks = {name: len(types[name].shape) for name in sorted(document.filter_names) if name in types}
    orders = {name: weight_order(rank) for name, rank in ranks.items() if rank > 2}
    stored_as = {name: document.arrays[name].dtype for name in names if name in document.narrow}
    return Recipe(
        OnnxNetwork(with_numbered_texts(document.without_arrays(types))), types, orders, stored_as, **settings
    )


def store_for(recipe: Recipe, document: Document, backend: Backend) -> WeightStore:
    require_unchanged(files := files_behind(document.arrays.values()))
    store = WeightStore(backend.open(), StoreLayout.of(recipe, backend.target.alignment), recipe.network.constants)
    store.write_all({("weight", name): document.arrays[name] for name in recipe.weights})
    require_unchanged(files)
    for each in files:
        each.give_back_pages()
    return store
