"""Which architecture and which head a config asks for."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from benday.base.errors import InputError, MismatchError, ModelError
from benday.base.options import option
from benday.base.registries import registered
from benday.formats.pretrained import HeadKind
from benday.models import architectures
from benday.models.model import Model
from benday.models.pretrained.architecture import ARCHITECTURES, Architecture
from benday.models.pretrained.config import Config

#: The values that are implemented, of settings that any architecture may have.
IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "pruned_heads": ({},),
    "add_cross_attention": (False,),
}


def all_architectures() -> dict[str, type[Architecture]]:
    """Return the architectures by `model_type`. A plugin's takes the place of a built-in one."""
    return {name: known for known in registered(ARCHITECTURES, architectures) for name in known.model_types}


def multimodal_types() -> dict[str, str]:
    """Return the `model_type` of each multimodal model whose text model is built, with the usual one of that."""
    return {outer: own for known in all_architectures().values() for outer, own in known.multimodal_types.items()}


def model_type_of(config: Mapping[str, Any]) -> str:
    """timm's configs have none."""
    return str(config.get("model_type") or ("timm_wrapper" if "architecture" in config else None))


def _runs_own_code(auto_map: object, known_modules: Collection[str]) -> bool:
    """Return whether a config's `auto_map` takes a model's class from any other module than those."""
    if not isinstance(auto_map, dict):
        return "AutoModel" in str(auto_map)
    # An entry is "module.Class", or "owner/repository--module.Class".
    paths = [str(path).rpartition("--")[2] for name, path in auto_map.items() if "AutoModel" in name]
    return any(path.partition(".")[0] not in known_modules for path in paths)


def architecture_of(config: Mapping[str, Any]) -> type[Architecture]:
    """Return the config's architecture. Refuse all that the config alone shows, so no weights are fetched in vain."""
    remedy = "For any other, export the model to ONNX with its own library, and give that file."
    if (model_type := model_type_of(config)) not in all_architectures():
        known = ", ".join(sorted({*all_architectures(), *multimodal_types()}))
        raise ModelError(f"config.json has the model_type {model_type!r}, and Benday builds {known}. {remedy}")
    architecture = all_architectures()[model_type]
    if _runs_own_code(config.get("auto_map"), architecture.own_code):
        raise ModelError(f"config.json has an auto_map: the model is its own code, which Benday never runs. {remedy}")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else quantization
        raise ModelError(
            f"config.json has a quantization_config: its weights are already quantized by {method!r:.40}, which Benday "
            f"does not read. Give the original model with {option('base_bits', 4)}, or a GGUF file of it."
        )
    settings = Config(config, architecture.defaults)
    for key, values in IMPLEMENTED.items():
        settings.require(key, *values)
    if "per_layer_config" not in architecture.defaults:
        settings.require("per_layer_config", {})
    with trusting("config.json"):
        architecture.check(settings)
    return architecture


def kind_of(config: Mapping[str, Any], class_name: str | None = None) -> HeadKind:
    """Return the kind of head of that class, or of the config's own."""
    classes, listed = architecture_of(config).classes(model_type_of(config)), config.get("architectures") or []
    class_name = class_name or (str(listed[0]) if isinstance(listed, list) and listed else None)
    if class_name is None:
        has_classifier = config.get("num_classes") and "image-classification" in classes.values()
        return "image-classification" if has_classifier else "base"
    if class_name not in classes:
        raise ModelError(
            f"config.json has the architecture {class_name!r}, and of its kind Benday builds {', '.join(classes)}. "
            "Name one of those there, or export the model to ONNX with its own library and give that file."
        )
    return classes[class_name]


def class_for(config: Mapping[str, Any], kind: HeadKind) -> str | None:
    classes = architecture_of(config).classes(model_type_of(config))
    return next((name for name, own in classes.items() if own == kind), None)


def can_take_head(model: Model, kind: HeadKind) -> bool:
    """Return whether the model's architecture, if it has one, can give it that head."""
    return bool(model.pretrained and class_for(model.pretrained.config, kind))


@contextmanager
def trusting(file: str) -> Iterator[None]:
    """Report what goes wrong in code that takes a file of settings at its word."""
    try:
        yield
    except (InputError, MismatchError) as error:
        raise ModelError(f"The model's settings do not fit each other ({error}) Fix its {file}.") from error
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, MemoryError, re.error) as error:
        raise ModelError(f"The model's settings are malformed ({error!r}). Fix its {file}.") from error
