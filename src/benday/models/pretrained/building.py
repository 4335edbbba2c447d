"""From a config and weights to a model, and from that to one with another head."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from benday.formats.pretrained import Pretrained
from benday.ir.encodings import EncodedMatrix
from benday.ir.types import FLOAT32, Array, is_float
from benday.models.adapters import Factors, Quantized, TokenRows
from benday.models.model import Model
from benday.models.modules.layers import quantize_layers
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.architecture import HEADS, Architecture
from benday.models.pretrained.calls import traced_module, traced_with_images
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import ScaledOutput
from benday.models.pretrained.layers import Backbone, LabelLayer, Pooler
from benday.models.pretrained.registry import architecture_of, class_for, trusting
from benday.models.pretrained.sentences import MODEL_SETTINGS, SentenceTransformer, modules_of
from benday.models.pretrained.vision import image_input_of, is_of_tower, tower_tensors, vision_of
from benday.models.pretrained.weights import Weights, require_shape
from benday.nn import Buffer, Linear, Module
from benday.nn.adapters.quantized import QuantizedLinear
from benday.nn.module import UNNAMED
from benday.nn.operations.sizes import concrete

#: Old checkpoints' buffers, and the heads of other classes. Any other tensor that nothing reads gets a warning.
USUALLY_UNUSED = re.compile(
    r"(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias|version|final_logits_bias|mask_token"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
    r"|^(cls|pooler|lm_head|vocab_\w+|head|decoder|(pre_)?classifier|classification_head|score|qa_outputs|fc)\."
)
#: The weights of the layer that has an output for each label, in any class.
LABEL_LAYER = re.compile(
    r"(classifier(\.1)?|score|fc|qa_outputs|(classifier|classification_head)\.out_proj)\.(weight|bias)"
)
#: The parameters of adapters and of trainable tokens.
ADDITION = re.compile(r"\.(lora_[AB](_\d+)?|lora_magnitude_vector|token_rows)$")


@dataclass
class StateDict:
    """Weights in any of their encodings. They may be named as under any of the architecture's heads."""

    arrays: Mapping[str, Array | EncodedMatrix]
    quantized: Mapping[str, Quantized] = field(default_factory=dict)
    adapters: Sequence[Factors] = ()
    token_rows: Sequence[TokenRows] = ()


def build(source: Pretrained, state: StateDict, seed: int | None = None) -> ModuleModel:
    """Return the model with the head `source.kind`. Given a seed, it initializes what that head lacks."""
    architecture_class = architecture_of(source.config)
    image_input, arrays = image_input_of(source), state.arrays
    if source.towers and image_input == "tiles":
        arrays = {**tower_tensors(source.towers), **arrays}
    weights = Weights(arrays, state.quantized, architecture_class.prefix, architecture_class.renamings, seed)
    with trusting("config.json"):
        architecture = architecture_class(Config(source.config, architecture_class.defaults, len(weights)), weights)
        module = _modules_for(architecture, source)
        vision = None if image_input == "none" else vision_of(source)
        if vision and image_input == "tiles":
            module.add_module(UNNAMED, vision.tower())
        ties, is_untied = _tie_weights(module, architecture, weights)
        head = _head_names(module)
        _quantize(module, weights, head)
        _load(module, architecture, weights, head)
        if vision:
            traced = traced_with_images(module, vision, takes_tiles=image_input == "tiles")
        else:
            traced = traced_module(module, architecture.inputs(source.kind))
        model = ModuleModel(traced, _pretrained=source).with_module(module)

    config = {**source.config, "architectures": [class_for(source.config, source.kind)]}
    config |= {"tie_word_embeddings": False} if is_untied else {}
    changed = {*map(weights.key, (*source.changed, *weights.newly_initialized))}
    source = replace(
        source,
        config=config | architecture.implied_settings(),
        unused=weights.unused,
        buffers={name: buffer.values for name, buffer in module.named_buffers() if name not in model.arrays},
        ties=ties,
        head=tuple(name for name in model.arrays if name in head),
        tower_weights=tuple(name for name in model.arrays if source.towers and is_of_tower(name, source.towers)),
        changed=tuple(name for name in model.arrays if weights.key(name) in changed),
        newly_initialized=tuple(weights.newly_initialized),
        max_positions=architecture.max_positions(),
        auxiliary_losses=_auxiliary_losses(architecture.config, model),
        label_layer=next((name for name, layer in module.named_modules() if isinstance(layer, LabelLayer)), None),
    )
    model = model.with_pretrained(source)
    model.load_warnings.extend([*source.load_warnings, *_warn_of_unused(weights.unused, architecture.spare_weights)])
    return _with_additions(model, state, weights.key)


def _auxiliary_losses(config: Config, model: ModuleModel) -> dict[str, float]:
    """As in transformers, a language model trains on its load-balancing loss if it has `output_router_logits`."""
    weight = config.get("router_aux_loss_coef") if config.get("output_router_logits") else 0
    return {"aux_loss": float(weight)} if weight and "aux_loss" in model.tensor_names else {}


def _modules_for(architecture: Architecture, source: Pretrained) -> Module:
    module: Module = getattr(architecture, HEADS[source.kind][0])()
    if source.kind in ("base", "encoder") and (sentence_modules := modules_of(source)):
        return SentenceTransformer(module, sentence_modules, source.settings_in(MODEL_SETTINGS))
    return module if source.output_scale is None else ScaledOutput(module, source.output_scale)


def _tie_weights(root: Module, architecture: Architecture, weights: Weights) -> tuple[dict[str, str], bool]:
    """Tie weights, unless the config or the checkpoint's own values keep them apart.

    Return the first name of each that is tied, by its second, and whether any was kept apart.
    """
    parameters, modules = dict(root.named_parameters()), dict(root.named_modules())
    names = {weights.key(name): name for name in parameters}
    ties, is_untied = {}, False
    for second_key, first_key in architecture.tied_weights.items():
        if second_key not in names or first_key not in names:
            continue
        second, first = names[second_key], names[first_key]
        is_tied = architecture.config["tie_word_embeddings"] or second_key in architecture.tied_if_equal
        if not weights.has(second):
            is_tied |= second_key in architecture.tied_if_missing
        elif is_tied and weights.has(first):
            is_tied = np.array_equal(weights.find(second), weights.find(first))  # type: ignore[arg-type]
        if is_tied:
            owner, _, attribute = second.rpartition(".")
            modules[owner].register_parameter(attribute, parameters[first])
            ties[second] = first
            weights.find(second)  # so that a copy under that name counts as used
        is_untied |= not is_tied
    return ties, is_untied


def _head_names(root: Module) -> set[str]:
    """Return the parameters outside the backbone, and those of its pooler."""

    def keys_in(kind: type[Module]) -> set[int]:
        return {weight.key for module in root.modules() if isinstance(module, kind) for weight in module.parameters()}

    of_backbone = keys_in(Backbone) - keys_in(Pooler)
    return {name for name, parameter in root.named_parameters() if parameter.key not in of_backbone}


def _quantize(root: Module, weights: Weights, head: set[str]) -> None:
    """A quantized weight that is now a part of the head may have to train, so it is left to be decoded."""
    found = {}
    for name, layer in root.named_modules():
        weight = weights.find_quantized(f"{name}.weight")
        if weight and isinstance(layer, Linear) and f"{name}.weight" not in head:
            require_shape(f"{name}.weight", weight.shape, concrete(layer.weight.shape))
            found[name] = weight
    if found:
        quantize_layers(root, found)


def _load(root: Module, architecture: Architecture, weights: Weights, head: set[str]) -> None:
    is_tied = architecture.config.get("tie_word_embeddings")
    always_tied = (*architecture.tied_if_missing, *architecture.tied_if_equal)
    ties = {second: first for second, first in architecture.tied_weights.items() if is_tied or second in always_tied}
    for name, parameter in root.named_parameters():
        # A checkpoint may have a tied weight under its second name alone.
        other_names = [second for second, first in ties.items() if first == weights.key(name)]
        if matrix := weights.find_encoded(name):
            require_shape(name, matrix.shape, concrete(parameter.shape))
            parameter.share_blocks(matrix)
        else:
            parameter.share(weights.take([name, *other_names], concrete(parameter.shape), name in head))
    tables = {id(table) for layer in root.modules() if isinstance(layer, QuantizedLinear) for table in layer.buffers()}
    for name, buffer in root.named_buffers():
        if id(buffer) not in tables:
            _load_buffer(name, buffer, weights, is_optional=name.endswith(architecture.optional_buffers))


def _load_buffer(name: str, buffer: Buffer, weights: Weights, is_optional: bool) -> None:
    if not buffer.persistent or (is_optional and not weights.has(name)):
        return
    array = (
        weights.take([name], concrete(buffer.shape), is_of_head=False)
        if buffer.dtype == FLOAT32
        else weights.find(name)
    )
    if array is not None:
        buffer.share(array.astype(buffer.dtype))


def _warn_of_unused(unused: Mapping[str, Array | EncodedMatrix], spare: str | None) -> list[str]:
    floats = (key for key, weight in unused.items() if isinstance(weight, EncodedMatrix) or is_float(weight.dtype))
    odd = [key for key in floats if not USUALLY_UNUSED.search(key) and not (spare and re.search(spare, key))]
    if not odd:
        return []
    return [
        f"The model that config.json describes has no use for {len(odd):,} of the stored tensors, such as "
        f"{odd[0]!r}. Check that the two belong together."
    ]


def _with_additions(model: ModuleModel, state: StateDict, key: Callable[[str], str]) -> ModuleModel:
    """Add the adapters and token rows of the layers that this head has, and freeze what they and quantizing freeze."""
    source = model.pretrained
    assert source is not None
    names = {key(name): name for own, role in model.roles.items() for name in (own, *role.aliases)}
    if state.adapters:
        adapters = renamed_adapters(state.adapters, model)
        adapters = [adapter for adapter in adapters if key(f"{adapter.module}.weight") in names]
        model = model.with_factors(adapters, source.trained_whole, source.adapter_dropout)
    if state.quantized:
        model = model.with_frozen_matrices(model.to_module(), source.trained_whole)
    tables = [rows._replace(table=names[key(rows.table)]) for rows in state.token_rows if key(rows.table) in names]
    return model.with_token_rows(tables) if tables else model


def weight_named(name: str, model: ModuleModel) -> str | None:
    """Return what this model calls a weight that may be named as under another head, if it has that."""
    key = _key_of(model)
    return next((own for own in model.roles if key(own) == key(name)), None)


def renamed_adapters(adapters: Iterable[Factors], model: ModuleModel) -> list[Factors]:
    """Return the adapters with the names that their layers have in this model, if it has them."""
    key = _key_of(model)
    names = {key(f"{name}.weight"): name for name, _ in model.traced.module.named_modules()}
    return [adapter._replace(module=names.get(key(f"{adapter.module}.weight"), adapter.module)) for adapter in adapters]


def _key_of(model: ModuleModel) -> Callable[[str], str]:
    assert model.pretrained is not None
    architecture = architecture_of(model.pretrained.config)
    return Weights({}, {}, architecture.prefix, architecture.renamings).key


def with_head(model: Model, wanted: Pretrained, seed: int | None, keeps_labels: bool) -> ModuleModel:
    """Return the model's weights and adapters under the config and the head that are `wanted`.

    Unless it `keeps_labels`, the layer with an output for each label is newly initialized.
    """

    def stays(name: str) -> bool:
        return keeps_labels or not LABEL_LAYER.fullmatch(name)

    array_of = model.arrays.__getitem__
    quantized, adapters = model.quantized_weights(array_of), model.adapters(array_of)
    encoded = {name: EncodedMatrix(array_of(name), encoding) for name, encoding in model.encodings.items()}
    plain = {
        name: array
        for name, array in model.arrays.items()
        if not ADDITION.search(name) and name.rpartition(".")[0] not in quantized
    }
    arrays = {**wanted.unused, **wanted.buffers, **plain, **encoded}
    state = StateDict(
        {name: array for name, array in arrays.items() if stays(name)},
        {name: weight for name, weight in quantized.items() if stays(name)},
        [adapter for adapter in adapters if stays(f"{adapter.module}.weight")],
        model.token_rows(array_of),
    )
    return build(wanted, state, seed)
