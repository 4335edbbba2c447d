"""From a model with adapters to a folder that the PEFT library loads."""

import re
from collections.abc import Collection
from functools import reduce

from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.folders import replacing_folder
from benday.formats.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from benday.formats.onnx.document import Document
from benday.formats.pretrained import label_names
from benday.formats.safetensors import write_tensors
from benday.ir.types import FLOAT32, Type
from benday.models.lora import adapter_names, factors_of
from benday.models.pretrained.building import architecture_of, class_for
from benday.models.pretrained.decoder import Decoder
from benday.models.pretrained.peft_reading import PREFIX, TASK_TYPES
from benday.models.pretrained.sentences import MODULES
from benday.models.pretrained.writing import ArrayOf, merged, source_of, write_files

MOST_LABELS_SHOWN = 12
#: What a new head changes in the base's config. PEFT has no place for them, so they go into the manifest.
LABEL_KEYS = ("id2label", "label2id", "problem_type", "pad_token_id", "label_names")


def _saved_whole(document: Document, weights: Collection[str]) -> list[str]:
    """The modules that PEFT is to replace. `weights` are those that training or the user may have changed."""
    source, adapters = source_of(document, "peft"), adapter_names(document)
    if not adapters:
        raise ModelError("PEFT's format holds adapters, and this model has none. Add --lora 8, or use benday.lora.")
    names = [name for name in document.roles if name not in adapters]
    changed = {*weights, *source.trained_whole}
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in names if name in changed))
    for module in modules:
        own = {name for name in (*names, *source.ties) if name.startswith(module and f"{module}.")}
        if not own <= {f"{module}.weight", f"{module}.bias"} - {*source.ties, *source.ties.values()} or "/" in module:
            raise ModelError(
                f"PEFT's format cannot hold new values for {min(own & changed)!r}, which is tied or is no layer's own. "
                "Write the format 'transformers'."
            )
    adapted = {name.rpartition(".lora_")[0] for name in adapters} - set(modules)
    if not adapted:
        raise ModelError(
            "Each adapted layer is a head or has a weight that trains, so PEFT would be left with no adapter. Write "
            "the format 'transformers'."
        )
    for module in (each for each in adapted if each.endswith(architecture_of(source.config).split_modules)):
        raise ModelError(
            f"transformers has no module {module!r} for PEFT to adapt. Leave it out of LoRA's targets, or write the "
            "format 'transformers'."
        )
    return modules


def check_adapter(document: Document, weights: Collection[str]) -> None:
    _saved_whole(document, weights)


def write_adapter(document: Document, path: PathLike, array_of: ArrayOf, weights: Collection[str]) -> None:
    """The adapter of a module that is saved whole is merged into it."""
    source, modules = source_of(document, "peft"), _saved_whole(document, weights)
    whole, architecture = merged(document, array_of)[1], architecture_of(source.config)
    arrays = {
        name: whole(name)
        for each in modules
        for leaf in ("weight", "bias")
        if (name := f"{each}.{leaf}") in document.roles
    }
    ranks, alphas = {}, {}
    for module, down, up, scale in (each for each in factors_of(document, array_of) if each.module not in modules):
        # Under its old name and its new one, since PEFT skips in silence those that it does not find.
        for name in (module, reduce(lambda name, pair: name.replace(*pair), architecture.renamings.items(), module)):
            arrays |= {f"{name}.lora_A.weight": down.T, f"{name}.lora_B.weight": up.T}
            ranks[name], alphas[name] = len(up), round(scale * len(up), 9)
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    settings = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES.get(source.kind),
        "auto_mapping": None
        if source.kind in TASK_TYPES
        else {"base_model_class": class_for(source.config, source.kind), "parent_library": "transformers"},
        "base_model_name_or_path": source.base,
        "revision": source.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "rank_pattern": {module: each for module, each in ranks.items() if each != rank},
        "alpha_pattern": {module: each for module, each in alphas.items() if each != alpha},
        "lora_dropout": source.adapter_dropout,
        "fan_in_fan_out": architecture.has_transposed_layers,
        "bias": "none",
        "target_modules": list(ranks),
        # PEFT adds "classifier" itself, and fails if a part of that is listed too.
        "modules_to_save": list(dict.fromkeys(re.sub(r"^classifier\..*", "classifier", each) for each in modules))
        or None,
    }
    labels = {key: source.config[key] for key in LABEL_KEYS if key in source.config and source.label_layer}
    with replacing_folder(path, {"feeding": source.feeding, "labels": labels, "base": source.base_digest}) as folder:
        names = source.files if MODULES in source.files else source.own_files  # sentence-transformers looks only here
        write_files(folder, {name: source.files[name] for name in names} | {ADAPTER_CONFIG: settings})
        types = {PREFIX + name: Type(array.shape, FLOAT32) for name, array in arrays.items()}
        write_tensors(folder / ADAPTER_WEIGHTS, types, lambda name: arrays[name.removeprefix(PREFIX)])


def loading_advice(document: Document) -> str | None:
    """PEFT's format has no place for these, so whoever loads the adapter must give them."""
    source = source_of(document, "peft")
    labels, padding = label_names(source.config), source.config.get("pad_token_id")
    if not source.label_layer:
        return None
    named = f"id2label={dict(enumerate(labels))}" if 0 < len(labels) <= MOST_LABELS_SHOWN else None
    given = [named or f"num_labels={document.initializer_shapes[f'{source.label_layer}.weight'][0]}"]
    given += [f"pad_token_id={padding}"] * issubclass(architecture_of(source.config), Decoder)
    sized = ", and call it with interpolate_pos_encoding=True" if source.config.get("model_type") == "vit" else ""
    return f"For PEFT, load the adapter's base with {' and '.join(given)}{sized}."
