"""From a config and weights to a document, and from that to one with another head."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from benday.base.errors import ModelError
from benday.formats.onnx.document import Document
from benday.formats.onnx.editing import set_outputs
from benday.formats.onnx.training_marks import mark_for_training
from benday.formats.pretrained import Pretrained
from benday.ir.network import Dimension, Signature
from benday.ir.types import FLOAT32, Array, is_float
from benday.models import architectures
from benday.models.model import document_of
from benday.models.pretrained.architecture import HEADS, Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.sentences import MODEL_SETTINGS, modules_of, sentence_embedding, truncated
from benday.models.pretrained.weights import Weights

#: The values that are implemented, of settings that any architecture may have.
IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "quantization_config": ({},),
    "pruned_heads": ({},),
    "per_layer_config": ({},),
    "add_cross_attention": (False,),
}
#: Old checkpoints' buffers, and the heads of other classes. Any other tensor that nothing reads gets a caution.
USUALLY_SPARE = re.compile(
    r"(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias|version|final_logits_bias|mask_token"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
    r"|^(cls|pooler|lm_head|vocab_\w+|head|decoder|(pre_)?classifier|classification_head|score|qa_outputs|fc)\."
)


@cache
def all_architectures() -> dict[str, type[Architecture]]:
    """By `model_type`."""
    files = (import_module(f"{architectures.__name__}.{each.name}") for each in iter_modules(architectures.__path__))
    found = (each for file in files for each in vars(file).values() if isinstance(each, type))
    return {name: each for each in found if issubclass(each, Architecture) for name in each.model_types}


def model_type_of(config: Mapping[str, Any]) -> str:
    """timm's configs have none."""
    return str(config.get("model_type") or ("timm_wrapper" if "architecture" in config else None))


def architecture_of(config: Mapping[str, Any]) -> type[Architecture]:
    """It refuses all that the config alone shows, so that no weights are fetched in vain."""
    remedy = "For any other, export the model to ONNX with its own library, and give that file."
    if (model_type := model_type_of(config)) not in all_architectures():
        known = ", ".join(sorted(all_architectures()))
        raise ModelError(f"config.json has the model_type {model_type!r}, and Benday builds {known}. {remedy}")
    if "AutoModel" in str(config.get("auto_map")):
        raise ModelError(f"config.json has an auto_map: the model is its own code, which Benday never runs. {remedy}")
    architecture = all_architectures()[model_type]
    settings = Config(config, architecture.defaults)
    for key, values in IMPLEMENTED.items():
        settings.require(key, *values)
    with trusting("config.json"):
        architecture.check(settings)
    return architecture


def kind_of(config: Mapping[str, Any], class_name: str | None = None) -> str:
    """The head of that class, or of the config's own."""
    classes, listed = architecture_of(config).classes(model_type_of(config)), config.get("architectures") or []
    class_name = class_name or (str(listed[0]) if isinstance(listed, list) and listed else None)
    if class_name is None:
        return "image" if config.get("num_classes") and "image" in classes.values() else "bare"
    if class_name not in classes:
        raise ModelError(
            f"config.json has the architecture {class_name!r}, and of its kind Benday builds {', '.join(classes)}. "
            "Name one of those there, or export the model to ONNX with its own library and give that file."
        )
    return classes[class_name]


def class_for(config: Mapping[str, Any], kind: str) -> str | None:
    classes = architecture_of(config).classes(model_type_of(config))
    return next((name for name, own in classes.items() if own == kind), None)


@contextmanager
def trusting(file: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, MemoryError, re.error) as error:
        raise ModelError(f"The checkpoint's settings are malformed ({error!r}). Mend its {file}.") from error


def build(
    source: Pretrained, arrays: Mapping[str, Array], seed: int | None = None, form: type[Architecture] | None = None
) -> Document:
    """With the head `source.kind`. Given a seed, it draws the weights that this head lacks. `form` overrides blocks."""
    architecture, kind = architecture_of(source.config), source.kind
    architecture = type(architecture.__name__, (form, architecture), {}) if form else architecture
    weights = Weights(arrays, architecture.prefix, architecture.renamings, seed)
    with trusting("config.json"):
        made = architecture(Config(source.config, architecture.defaults), weights)
        main = getattr(made, HEADS[kind][0])()
        if kind in ("bare", "encoder"):
            outputs = {"last_hidden_state": main} | made.other_outputs(main)
            if modules := modules_of(source):
                vectors = sentence_embedding(made, main, modules)
                outputs["sentence_embedding"] = truncated(vectors, source.settings_in(MODEL_SETTINGS))
        else:
            outputs = {"logits": main if source.spread is None else main * source.spread.astype(FLOAT32)}
    outputs |= made.more_outputs
    document = document_of(made.builder.build(*(made.op.Identity(each, name=name) for name, each in outputs.items())))
    set_outputs(document, {name: _named(each.shape or (), document.inputs) for name, each in document.outputs.items()})
    mark_for_training(document, made.fixed_rows)
    for second, first in made.ties.items():
        if second.endswith(("lm_head.weight", "decoder.weight", "projector.weight")):  # LoRA's name for that layer
            document.roles[first] = replace(document.roles[first], aliases=(second,))
    config = {**source.config, "architectures": [class_for(source.config, kind)]}
    keys = {weights.key(name) for name in source.changed}
    document.pretrained = replace(
        source,
        config=config | ({"tie_word_embeddings": False} if made.is_untied else {}) | made.spelled_out(),
        spare=weights.unused,
        kept=made.kept,
        ties=made.ties,
        head=tuple(made.head),
        changed=tuple(name for name in document.arrays if name in weights.drawn or weights.key(name) in keys),
        drawn=tuple(weights.drawn),
        longest=made.longest_text(),
        label_layer=made.label_layer,
    )
    document.cautions += source.cautions
    if odd := [key for key, array in weights.unused.items() if is_float(array.dtype) and not USUALLY_SPARE.search(key)]:
        document.cautions.append(
            f"The model that config.json describes has no use for {len(odd):,} of the checkpoint's tensors, such as "
            f"{odd[0]!r}. Check that the two belong together."
        )
    return document


def _named(shape: Sequence[Dimension], inputs: Mapping[str, Signature]) -> Signature:
    """Shape inference loses the names of free axes at a Reshape."""
    tokens = inputs.get("decoder_input_ids") or inputs.get("input_ids")
    leading = tokens.shape if tokens and tokens.shape and len(shape) == 3 else ("batch",)
    return Signature(FLOAT32, (*leading, *shape[len(leading) :]))
