"""From a folder of the PEFT library to its base with the adapters."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benday.base.errors import ModelError
from benday.formats.hub import SCHEME
from benday.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFolder
from benday.formats.onnx.document import Document
from benday.formats.pretrained import label_names
from benday.formats.safetensors import read_tensors
from benday.ir.types import Array
from benday.models.lora import Factors, with_factors
from benday.models.pretrained.building import architecture_of, build, class_for, kind_of, trusting
from benday.models.pretrained.reading import companions_in, notes_in, read_parts
from benday.models.pretrained.rebuilding import LABEL_LAYER, renamed
from benday.models.pretrained.writing import source_of

PREFIX = "base_model.model."
#: By the kind of head. PEFT has none for the others.
TASK_TYPES = {
    "bare": "FEATURE_EXTRACTION",
    "text": "SEQ_CLS",
    "tokens": "TOKEN_CLS",
    "next": "CAUSAL_LM",
    "translation": "SEQ_2_SEQ_LM",
}
#: The settings that are read, or that the tensors show, or that change no number. Any other must be off.
UNDERSTOOD = {
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "bias", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
#: Other ways to start an adapter change the base's weights too.
HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")
FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")


def _refusal(subject: str) -> ModelError:
    return ModelError(
        f"The adapter has {subject}, which Benday does not implement. Merge it into its base with PEFT's "
        "merge_and_unload, and give that checkpoint."
    )


def _base_of(folder: ModelFolder, settings: Mapping[str, Any]) -> ModelFolder:
    name = str(settings.get("base_model_name_or_path") or "")
    places = [name, os.path.join(folder.path(ADAPTER_CONFIG).parent, name)] if name else []
    if place := next(filter(os.path.isdir, places), None):
        return ModelFolder(place)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ModelError(
            f"The adapter's base is {name!r}, which is neither a folder nor a repository. Set base_model_name_or_path "
            f"in its {ADAPTER_CONFIG}."
        )
    revision = settings.get("revision")
    return ModelFolder(SCHEME + name + (f"@{revision}" if revision else ""), may_lack_owner=True)


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    given = (
        alpha
        for key, alpha in (settings.get("alpha_pattern") or {}).items()
        if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return float(next(given, settings.get("lora_alpha", 8)) / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def _kind(settings: Mapping[str, Any], config: Mapping[str, Any], own: str) -> str:
    task_type = settings.get("task_type")
    if task_type is None:
        name = (settings.get("auto_mapping") or {}).get("base_model_class")
        return kind_of(config, name) if name else own
    kind = next((kind for kind, each in TASK_TYPES.items() if each == task_type), None)
    if kind is None or not class_for(config, kind):
        raise _refusal(f"the task_type {task_type} for this architecture")
    return own if (kind, own) == ("bare", "encoder") else kind


def read_adapter(folder: ModelFolder) -> Document:
    """Its base with the adapters. They are its parameters, with the modules that were saved whole."""
    settings = folder.settings(ADAPTER_CONFIG)
    for key, value in settings.items():
        is_other = value not in {"peft_type": ["LORA"], "init_lora_weights": HARMLESS_STARTS}.get(key, [value])
        if is_other or (value and key not in UNDERSTOOD):
            raise _refusal(f"{key} = {value!r}")
    if not folder.has(ADAPTER_WEIGHTS):
        folder.refuse_pickles()
    tensors = {name.removeprefix(PREFIX): array for name, array in read_tensors(folder.path(ADAPTER_WEIGHTS)).items()}
    base, notes = _base_of(folder, settings), notes_in(folder)
    source, arrays = read_parts(base, with_modules=settings.get("task_type") in (None, TASK_TYPES["bare"]))
    if notes.get("base") not in (None, source.base_digest) and source.base_digest:
        raise ModelError(
            f"The adapter's base, {source.base!r}, has been written anew since the adapter was trained on it. Set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to the one that it started from."
        )
    with trusting(ADAPTER_CONFIG):
        whole = {
            name.replace(".base_layer.", "."): array for name, array in tensors.items() if not FACTOR.fullmatch(name)
        }
        architecture, config = architecture_of(source.config), source.config
        if counts := [len(array) for name, array in whole.items() if LABEL_LAYER.fullmatch(name)]:
            known = {**config, **notes.get("labels", {})}
            names = (
                label_names(known) if len(label_names(known)) == counts[0] else [f"LABEL_{n}" for n in range(counts[0])]
            )
            config = architecture.with_labels(known, names)
        source = replace(
            source.with_files(companions_in(folder)),
            config=config,
            kind=_kind(settings, config, source.kind),
            feeding=notes.get("feeding", source.feeding),
            adapter_dropout=float(settings.get("lora_dropout") or 0),
            changed=tuple(whole),
            is_adapter=True,
        )
        document = build(source, arrays | whole)
        _require_all_used(document, whole)
        factors = []
        for module in dict.fromkeys(found[1] for name in tensors if (found := FACTOR.fullmatch(name))):
            for name in (name for side in "AB" if (name := f"{module}.lora_{side}.weight") not in tensors):
                raise ModelError(f"The adapter lacks {name!r}. Download it again.")
            down, up = (tensors[f"{module}.lora_{side}.weight"].T for side in "AB")
            factors.append(Factors(module, down, up, _scale(settings, module, len(up))))
    factors = list({each.module: each for each in renamed(factors, document)}.values())
    adapted = {f"{each.module}.weight" for each in factors}
    trained = [
        name
        for name in source_of(document, "peft").changed
        if adapted.isdisjoint((name, *document.roles[name].aliases))
    ]
    return replace(with_factors(document, factors, trained, source.adapter_dropout), path=base.path(CONFIG))


def _require_all_used(document: Document, whole: Mapping[str, Array]) -> None:
    source = source_of(document, "peft")
    for name, array in whole.items():
        if any(array is each for each in source.spare.values()):
            raise _refusal(f"the tensor {name!r}")
    for second, first in source.ties.items():
        if first in source.changed and second not in whole:  # PEFT leaves the other with the old values
            raise _refusal(f"new values for {first!r} and none for {second!r}, to which that is tied")
