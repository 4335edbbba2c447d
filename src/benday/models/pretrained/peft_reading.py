"""From a folder of the PEFT library to its base with the adapters."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benday.base.errors import ModelError
from benday.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFolder
from benday.formats.pretrained import HeadKind, label_names
from benday.formats.safetensors import read_tensors
from benday.ir.types import FLOAT32, Array
from benday.models.adapters import Factors, TokenRows
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.base_location import find_base
from benday.models.pretrained.building import LABEL_LAYER, StateDict, build, renamed_adapters, weight_named
from benday.models.pretrained.multimodal import HEAD_KINDS
from benday.models.pretrained.peft_experts import read_target
from benday.models.pretrained.reading import checked_manifest, processor_files_in, read_parts
from benday.models.pretrained.registry import architecture_of, class_for, kind_of, trusting
from benday.models.pretrained.sentences import MODULES
from benday.models.pretrained.vision import is_of_tower
from benday.models.pretrained.writing import source_of
from benday.nn.adapters.lora import MAGNITUDES

PREFIX = "base_model.model."
#: By the kind of head. PEFT has none for the others.
TASK_TYPES: dict[HeadKind, str] = {
    "base": "FEATURE_EXTRACTION",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
    "causal-lm": "CAUSAL_LM",
    "seq2seq-lm": "SEQ_2_SEQ_LM",
}
#: The settings that are read, or that the tensors show, or that change no number. Any other must be off.
UNDERSTOOD = {
    *("peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "bias", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    *("trainable_token_indices", "target_parameters", "use_dora"),
}
#: Other ways to start an adapter change the base's weights too.
HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")
FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
#: After a module's name: the values of its trainable tokens' rows, which replace those of the base.
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
#: What PEFT's wrappers of a module put into the names of its weights.
WRAPPER = re.compile(r"\.((token_adapter\.)?base_layer|modules_to_save)\.")
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|shared)\.weight")


def _refusal(subject: str) -> ModelError:
    return ModelError(
        f"The adapter has {subject}, which Benday does not implement. Merge it into its base with PEFT's "
        "merge_and_unload, and give that model."
    )


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    given = (
        alpha
        for key, alpha in (settings.get("alpha_pattern") or {}).items()
        if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return float(next(given, settings.get("lora_alpha", 8)) / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def _kind(settings: Mapping[str, Any], config: Mapping[str, Any], own: HeadKind, is_multimodal: bool) -> HeadKind:
    task_type = settings.get("task_type")
    if task_type is None:
        name = (settings.get("auto_mapping") or {}).get("base_model_class")
        of_multimodal = (kind for ending, kind in HEAD_KINDS.items() if is_multimodal and str(name).endswith(ending))
        return next(of_multimodal, None) or (kind_of(config, name) if name else own)
    kind = next((kind for kind, known in TASK_TYPES.items() if known == task_type), None)
    if kind is None or not class_for(config, kind):
        raise _refusal(f"the task_type {task_type} for this architecture")
    return own if (kind, own) == ("base", "encoder") else kind


def read_adapter(folder: ModelFolder) -> ModuleModel:
    """Return an adapter's base with the adapters. Those and the modules that were saved whole are its parameters."""
    notes, settings = checked_manifest(folder), folder.settings(ADAPTER_CONFIG)
    for key, value in settings.items():
        is_other = value not in {"peft_type": ["LORA"], "init_lora_weights": HARMLESS_STARTS}.get(key, [value])
        if is_other or (value and key not in UNDERSTOOD):
            raise _refusal(f"{key} = {value!r}")
    if not folder.has(ADAPTER_WEIGHTS):
        folder.refuse_pickles()
    tensors = {name.removeprefix(PREFIX): array for name, array in read_tensors(folder.path(ADAPTER_WEIGHTS)).items()}
    base = find_base(folder, settings, notes)
    source, arrays = read_parts(base, _owner_of_modules(folder, base, settings))
    if notes.get("base") not in (None, source.base_digest) and source.base_digest:
        raise ModelError(
            f"The adapter's base, {source.base!r}, has been written anew since the adapter was trained on it. Set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to the one that it started from."
        )
    if towers := source.towers:
        of_tower = [name for name in tensors if is_of_tower(name, towers)]
        if _changes_anything(tensors, of_tower):
            source = replace(source, towers=replace(towers, image_input="tiles"))
        else:  # targets such as q_proj match the tower too, where tuning on texts leaves them at zero
            tensors = {name: array for name, array in tensors.items() if name not in of_tower}
    with trusting(ADAPTER_CONFIG):
        whole = {
            WRAPPER.sub(".", name): array
            for name, array in tensors.items()
            if not FACTOR.fullmatch(name)
            and not name.endswith((TOKEN_ROWS, MAGNITUDES))
            and ".original_module." not in name
        }
        architecture, config = architecture_of(source.config), source.config
        for name in filter(EMBEDDING.fullmatch, whole):  # it is longer than the base's if tokens were added
            config = {**config, "vocab_size": len(whole[name])}
        if "lm_head.bias" in whole:  # a head for CTC gains a row for each new character
            config = {**config, "vocab_size": len(whole["lm_head.bias"])}
        if counts := [len(array) for name, array in whole.items() if LABEL_LAYER.fullmatch(name)]:
            known = {**config, **notes.get("labels", {})}
            names = (
                label_names(known) if len(label_names(known)) == counts[0] else [f"LABEL_{n}" for n in range(counts[0])]
            )
            config = architecture.with_labels(known, names)
        source = replace(
            source.with_files(processor_files_in(folder)),
            config=config,
            kind=_kind(settings, config, source.kind, bool(source.towers)),
            processor_config=notes.get("feeding", source.processor_config),
            adapter_dropout=float(settings.get("lora_dropout") or 0),
            changed=tuple(whole),
            is_adapter=True,
        )
        model = build(source, StateDict(arrays | whole))
        _require_all_used(model, whole)
        factors = list(_factors(model, tensors, settings))
    factors = list({adapter.module: adapter for adapter in renamed_adapters(factors, model)}.values())
    adapted = {f"{factor.module}.weight" for factor in factors}
    trained = [name for name in source_of(model).changed if adapted.isdisjoint((name, *model.roles[name].aliases))]
    model = model.with_factors(factors, trained, source.adapter_dropout)
    with trusting(ADAPTER_CONFIG):
        if tables := list(_token_rows(model, tensors, settings.get("trainable_token_indices"))):
            model = model.with_token_rows(tables)
    if form := notes.get("quantization"):  # the adapters make up for the rounding of that base
        model = model.quantized(form.get("bits"), form.get("block"))
    return model


def _changes_anything(tensors: Mapping[str, Array], names: list[str]) -> bool:
    return any(not FACTOR.fullmatch(name) or (".lora_B." in name and tensors[name].any()) for name in names)


def _factors(model: ModuleModel, tensors: Mapping[str, Array], settings: Mapping[str, Any]) -> Iterator[Factors]:
    has_dora = bool(settings.get("use_dora"))
    if not has_dora and any(name.endswith(MAGNITUDES) for name in tensors):
        raise ModelError(f"The adapter has DoRA's magnitudes, but its {ADAPTER_CONFIG} lacks use_dora. Set that.")

    def tensor(name: str) -> Array:
        if name not in tensors:
            raise ModelError(f"The adapter lacks {name!r}. Download it again.")
        return tensors[name]

    for module in dict.fromkeys(found[1] for name in tensors if (found := FACTOR.fullmatch(name))):
        lora_a, lora_b = (tensor(f"{module}.lora_{side}.weight") for side in "AB")
        target, adapter = read_target(module, lora_a, lora_b, model, settings)
        magnitudes = tensor(f"{module}.{MAGNITUDES}") if has_dora else None
        yield adapter._replace(scale=_scale(settings, target, adapter.rank), magnitudes=magnitudes)


def _owner_of_modules(adapter: ModelFolder, base: ModelFolder, settings: Mapping[str, Any]) -> ModelFolder | None:
    """Return the folder whose sentence-transformers modules follow the model, unless the adapter is for a head."""
    if settings.get("task_type") not in (None, TASK_TYPES["base"]) or "ForMaskedLM" in str(
        settings.get("auto_mapping")
    ):
        return None
    return adapter if adapter.has(MODULES) else base


def _token_rows(model: ModuleModel, tensors: Mapping[str, Array], indices: Any) -> Iterator[TokenRows]:
    """`indices` lists the trainable tokens of the input embedding, or has such a list for each module's name."""
    for name in (name for name in tensors if name.endswith(TOKEN_ROWS)):
        module = name.removesuffix(TOKEN_ROWS)
        table = weight_named(f"{module}.weight", model)
        if table is None:
            raise _refusal(f"trainable tokens in {module!r}, apart from the embedding to which that is tied")
        if isinstance(indices, dict):
            tokens = [tokens for key, tokens in indices.items() if module.endswith(key)][0]  # noqa: RUF015 (IndexError)
        else:
            tokens = indices
        rows = model.matrix(table)[tokens].astype(FLOAT32)
        if rows.shape != tensors[name].shape or min(tokens) < 0:
            raise ModelError(f"The adapter's {name!r} does not fit its trainable_token_indices. Download it again.")
        yield TokenRows(table, tokens, tensors[name].astype(FLOAT32) - rows)


def _require_all_used(model: ModuleModel, whole: Mapping[str, Array]) -> None:
    source = source_of(model)
    for name, array in whole.items():
        if any(array is unused for unused in source.unused.values()):
            raise _refusal(f"the tensor {name!r}")
    for second, first in source.ties.items():
        if first in source.changed and second not in whole:  # PEFT leaves the other with the old values
            raise _refusal(f"new values for {first!r} and none for {second!r}, to which that is tied")
