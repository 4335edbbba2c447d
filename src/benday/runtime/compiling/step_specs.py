"""From a model to a step spec and a weight store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benday.backends.backend import Backend
from benday.backends.store import StoreLayout, WeightStore
from benday.base.mapped import can_read_in_place, files_behind, require_unchanged
from benday.models.model import Model
from benday.ops.layers.convolution import weight_order
from benday.training.step_spec import StepSpec


def step_spec_for(model: Model, also_weights: Iterable[str] = (), **settings: Any) -> StepSpec:
    """Return the model's step spec. It keeps only constants, so dropping the `Model` frees the weights that train."""
    frozen = (*model.frozen_weight_names, *sorted(model.low_precision_names))
    names = dict.fromkeys((*model.parameter_names, *also_weights, *frozen))
    types = {name: model.type_of(name) for name in names}
    ranks = {name: len(types[name].shape) for name in sorted(model.filter_names) if name in types}
    orders = {name: weight_order(rank) for name, rank in ranks.items() if rank > 2}
    stored_as = {name: model.arrays[name].dtype for name in names if name in model.low_precision_names}
    if settings.get("ranks", 1) > 1:
        settings["use_order"] = tuple(model.in_order_of_use(names))
    settings |= {"outputs": tuple(model.outputs), "tensor_names": tuple(model.tensor_names)}
    settings["auxiliary_losses"] = tuple(model.auxiliary_losses.items())
    dtypes = {name: stored_as.get(name, type.dtype) for name, type in types.items()}
    settings["mapped"] = tuple(name for name in names if can_read_in_place(model.arrays[name], dtypes[name]))
    adapter_names = (*model.adapter_scales, *model.magnitude_names, *model.trainable_tokens)
    return StepSpec(model.network(types), types, orders, stored_as, adapter_names=adapter_names, **settings)


def store_for(step_spec: StepSpec, model: Model, backend: Backend, offload: Path | None = None) -> WeightStore:
    require_unchanged(files := files_behind(model.arrays.values()))
    layout = StoreLayout.of(step_spec, backend.target.alignment)
    store = WeightStore(backend.open(), layout, step_spec.network.constants, offload)
    keys = [("weight", name) for name in step_spec.weights]
    # All at once is faster, but has the whole file in memory beside its copy.
    for some in [[key] for key in keys] if step_spec.shards_weights or step_spec.offloads else [keys]:
        store.write_all({key: step_spec.own_shard(key, model.arrays[key[1]]) for key in some})
        for file in files:
            file.give_back_pages()
    require_unchanged(files)
    return store
