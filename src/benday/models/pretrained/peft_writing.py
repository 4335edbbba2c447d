"""From a model with adapters to a folder that the PEFT library loads."""

import os
import re
from collections.abc import Collection
from functools import reduce
from pathlib import Path
from typing import Any

from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.folders import replacing_folder
from benday.base.options import option
from benday.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from benday.formats.pretrained import GENERATION_CONFIG, TOKENIZER_CONFIG, VOCABULARIES, Pretrained, label_names
from benday.formats.safetensors import write_tensors
from benday.ir.types import FLOAT32, DType, Type
from benday.models.adapters import ArrayOf
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.modules.weights import Kind, kinds_of
from benday.models.pretrained.base_location import locate_base
from benday.models.pretrained.multimodal import name_in_memory
from benday.models.pretrained.peft_experts import target_of
from benday.models.pretrained.peft_reading import PREFIX, TASK_TYPES, TOKEN_ROWS
from benday.models.pretrained.registry import architecture_of, class_for, model_type_of
from benday.models.pretrained.vision import image_input_of
from benday.models.pretrained.writing import float_weights, require_pretrained, write_files, write_weights
from benday.models.rounding import rounded
from benday.nn.adapters.lora import MAGNITUDES
from benday.nn.module import unwrapped

MOST_LABELS_SHOWN = 12
#: What a new head changes in the base's config. PEFT has no place for them, so they go into the manifest.
LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id", "label_names")
#: By `model_type`, for the architectures whose older checkpoints do not name one.
TOKENIZER_CLASSES = {
    "bart": "BartTokenizer",
    "bert": "BertTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "BertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "marian": "MarianTokenizer",
    "mpnet": "MPNetTokenizer",
    "mt5": "T5Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "wav2vec2": "Wav2Vec2CTCTokenizer",
    "whisper": "WhisperTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}


def _is_of_sentence_module(name: str) -> bool:
    """A dense layer of sentence-transformers has a folder of its own, and PEFT knows nothing of it."""
    return "/" in name


def _saved_whole(model: ModuleModel, weights: Collection[str]) -> list[str]:
    """Return the modules that PEFT is to replace. `weights` are those that training or the user may have changed."""
    source, adapters = require_pretrained(model)[1], model.adapter_scales
    if not adapters:
        raise ModelError(f"PEFT's format holds adapters, and this model has none. Add {option('lora', 8)}.")
    kinds = kinds_of(model.traced.module)
    names = [name for name in model.roles if kinds[name] not in (Kind.ADAPTER, Kind.TOKEN_ROWS)]
    names = [name for name in names if not _is_of_sentence_module(name)]
    changed = {*weights, *source.trained_whole}
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in names if name in changed))
    for module in modules:
        own = {name for name in (*names, *source.ties) if name.startswith(module and f"{module}.")}
        if f"{module}.weight" in model.expert_counts or not own <= {f"{module}.weight", f"{module}.bias"} - {
            *source.ties,
            *source.ties.values(),
        }:
            raise ModelError(
                f"PEFT's format cannot hold new values for {min(own & changed)!r}, which is tied or is no layer's own. "
                "Write the format 'transformers'."
            )
    adapted = {name.rpartition(".lora_")[0] for name in adapters if not _is_of_sentence_module(name)} - set(modules)
    if not adapted:
        raise ModelError(
            "Each adapted layer is a head or has a weight that trains, so PEFT would be left with no adapter. Write "
            "the format 'transformers'."
        )
    for module in (name for name in adapted if name.endswith(architecture_of(source.config).split_modules)):
        raise ModelError(
            f"transformers has no module {module!r} for PEFT to adapt. Leave it out of LoRA's targets, or write the "
            "format 'transformers'."
        )
    return modules


def _with_tokenizer_class(source: Pretrained) -> dict[str, dict[str, Any]]:
    """An adapter has no config.json from which transformers could tell the class of its tokenizer."""
    settings = source.settings_in(TOKENIZER_CONFIG)
    if settings.get("tokenizer_class") or source.files.keys().isdisjoint(("tokenizer.json", *VOCABULARIES)):
        return {}
    usual = TOKENIZER_CLASSES.get(model_type_of(source.config), "PreTrainedTokenizerFast")
    return {TOKENIZER_CONFIG: settings | {"tokenizer_class": source.config.get("tokenizer_class") or usual}}


def _spellings(name: str, source: Pretrained) -> list[str]:
    """Return each name that transformers may have for a module, since PEFT skips in silence those that it lacks."""
    if image_input_of(source) != "none":  # it is of no use to the class of the text model alone
        return [name_in_memory(name, source)]
    renamed = reduce(lambda name, pair: name.replace(*pair), architecture_of(source.config).renamings.items(), name)
    return [name_in_memory(name, source), renamed]


def check_adapter(model: Model, weights: Collection[str]) -> None:
    _saved_whole(require_pretrained(model, "peft")[0], weights)


def write_adapter(
    model: Model, path: PathLike, array_of: ArrayOf, weights: Collection[str], dtype: DType = FLOAT32
) -> None:
    """Write PEFT's folder. The adapter of a module that is saved whole is merged into that module."""
    model, source = require_pretrained(model, "peft")
    modules = _saved_whole(model, weights)
    shapes, whole = float_weights(model, array_of)
    arrays = {
        name_in_memory(name, source): whole(name)
        for module in modules
        for leaf in ("weight", "bias")
        if (name := f"{module}.{leaf}") in model.roles
    }
    token_indices = {}
    for table, tokens, changes in model.token_rows(array_of):
        if (module := table.removesuffix(".weight")) not in modules:
            module = name_in_memory(module, source)
            token_indices[module] = list(tokens)
            arrays[module + TOKEN_ROWS] = model.matrix(table, array_of)[list(tokens)].astype(FLOAT32) + changes
    ranks, alphas, parameters = {}, {}, []
    adapters = [x for x in model.adapters(array_of) if x.module not in modules and not _is_of_sentence_module(x.module)]
    for adapter in adapters:
        target = target_of(adapter, adapters, unwrapped(model.traced.module.get_submodule(adapter.module)))
        for name, in_file in zip(_spellings(target.name, source), _spellings(target.in_file, source), strict=True):
            arrays |= {f"{in_file}.lora_A.weight": target.lora_a, f"{in_file}.lora_B.weight": target.lora_b}
            if adapter.magnitudes is not None:
                arrays[f"{in_file}.{MAGNITUDES}"] = adapter.magnitudes
            ranks[name], alphas[name] = adapter.rank, round(adapter.scale * adapter.rank, 9)
            parameters += [name] if target.is_parameter else []
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    location = locate_base(Path(source.base), path) if os.path.isabs(source.base) else None
    # PEFT's class for a task hands the model `input_ids`, which a model of sound does not take.
    task_type = TASK_TYPES.get(source.kind) if model.inputs.keys() & {"input_ids", "pixel_values"} else None
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task_type,
        "auto_mapping": None
        if task_type
        else {"base_model_class": class_for(source.config, source.kind), "parent_library": "transformers"},
        "base_model_name_or_path": location.name if location else source.base,
        "revision": source.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "lora_dropout": 0.0 if parameters else source.adapter_dropout,  # PEFT refuses to have both
        "fan_in_fan_out": any(getattr(layer, "fan_in_fan_out", False) for layer in model.traced.module.modules()),
        "bias": "none",
        "target_modules": [name for name in ranks if name not in parameters],
        # PEFT adds "classifier" itself, and fails if a part of that is listed too.
        "modules_to_save": list(
            dict.fromkeys(
                re.sub(r"^classifier\..*", "classifier", name_in_memory(module, source)) for module in modules
            )
        )
        or None,
    }
    if model.magnitude_names:
        settings["use_dora"] = True
    if parameters:
        settings["target_parameters"] = parameters
    if token_indices:
        settings["trainable_token_indices"] = token_indices
    labels = {key: source.config[key] for key in LABEL_KEYS if key in source.config and source.label_layer}
    notes = {"feeding": source.processor_config, "labels": labels, "base": source.base_digest}
    if location:
        notes["base_location"] = location._asdict()
    if quantization := model.quantization:
        notes["quantization"] = quantization
    with replacing_folder(path, notes) as folder:
        write_files(folder, {**source.files, **_with_tokenizer_class(source), ADAPTER_CONFIG: settings})
        dense = {name: shape for name, shape in shapes.items() if _is_of_sentence_module(name)}
        write_weights(
            folder,
            {name: Type(shape, dtype) for name, shape in dense.items()},
            lambda name: rounded(name, whole(name), dtype),
        )
        types = {PREFIX + name: Type(array.shape, dtype) for name, array in arrays.items()}
        write_tensors(
            folder / ADAPTER_WEIGHTS, types, lambda name: rounded(name, arrays[name.removeprefix(PREFIX)], dtype)
        )


def loading_advice(model: Model) -> str | None:
    """PEFT's format has no place for these, so whoever loads the adapter must give them."""
    source = require_pretrained(model, "peft")[1]
    labels, padding = label_names(source.config), source.config.get("pad_token_id")
    if GENERATION_CONFIG in source.own_files and source.kind == "causal-lm":
        return (
            "PEFT stops generating only at the end tokens of the base. Give its generate the argument "
            "generation_config=GenerationConfig.from_pretrained(ADAPTER)."
        )
    if source.kind == "ctc":
        size = source.config["vocab_size"]
        return f"For PEFT, load the adapter's base with vocab_size={size} and ignore_mismatched_sizes=True."
    if not source.label_layer or source.kind == "question-answering":
        return None
    named = f"id2label={dict(enumerate(labels))}" if 0 < len(labels) <= MOST_LABELS_SHOWN else None
    given = [named or f"num_labels={len(model.arrays[f'{source.label_layer}.weight'])}"]
    if architecture_of(source.config).is_decoder_only:
        given.append(f"pad_token_id={padding}")
    sized = ", and call it with interpolate_pos_encoding=True" if source.config.get("model_type") == "vit" else ""
    return f"For PEFT, load the adapter's base with {' and '.join(given)}{sized}."
