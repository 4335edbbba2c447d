"""How a stored training state recognizes the model that it belongs to. docs/reference/checkpoints.md gives the rules.

An identity is plain JSON, and has no generated name in it. So it stays the same when Benday spells an architecture, a
head or an adapter in other nodes. Training checkpoints check the weights' names, shapes and frozen contents beside it.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from benday.formats.onnx.graph import OnnxGraph, Origin
from benday.formats.onnx.structure import Structure, structure_of
from benday.formats.pretrained import Pretrained
from benday.models.model import Model
from benday.models.modules.layers import lora_modules
from benday.models.modules.model import ModuleModel
from benday.models.onnx import lora, token_rows
from benday.models.onnx.model import OnnxModel
from benday.models.pretrained.registry import architecture_of, model_type_of
from benday.models.pretrained.sentences import MODEL_SETTINGS, modules_of
from benday.nn.module import unwrapped

Identity = dict[str, Any]

#: The keys of a config that change nothing in what a model computes from given weights.
DESCRIPTIVE_KEYS = frozenset(
    (
        *("transformers_version", "name_or_path", "architectures", "model_type", "auto_map", "unsloth_version"),
        *("dtype", "torch_dtype", "initializer_range", "initializer_factor", "init_std", "gradient_checkpointing"),
        *("use_cache", "cache_implementation", "return_dict", "output_attentions", "output_hidden_states"),
        *("output_past", "attn_implementation", "torchscript", "use_bfloat16", "chunk_size_feed_forward"),
        *("id2label", "label2id", "num_labels", "label_names", "label_descriptions", "problem_type"),
        *("finetuning_task", "task_specific_params", "tokenizer_class", "transformers.js_config", "pretrained_cfg"),
        *("bos_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids", "suppress_tokens"),
        *("begin_suppress_tokens", "do_sample", "temperature", "top_k", "top_p", "num_beams", "early_stopping"),
        *("max_length", "min_length", "min_new_tokens", "length_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    )
)


def identity_of(model: Model) -> Identity:
    """Return the identity of a model. It needs none of the model's arrays."""
    if model.pretrained:
        identity = _pretrained_identity(model.pretrained)
    elif isinstance(model, ModuleModel):
        identity = {"class": type(unwrapped(model.traced.module)).__name__}
    else:
        identity = _onnx_identity(model.to_onnx())
    identity["adapters"] = _digest(_adapter_settings(model))
    return dict(json.loads(json.dumps(identity)))  # as it will be once it has been stored and read


def find_difference(stored: Identity, present: Identity) -> str | None:
    """Describe the `stored` model by what sets it apart from the `present` one, or return None if they agree."""
    same_origin = "origin" in stored and stored["origin"] == present.get("origin")
    keys = ("architecture", "class") if same_origin else ("architecture", "class", "graph")
    if any(stored.get(key) != present.get(key) for key in keys):
        return "another model, whose weights only have the same names and shapes"
    if not same_origin and stored.get("attributes") != present.get("attributes"):
        return "a model whose nodes have other settings"
    if key := _differing_config_key(stored, present):
        return f"a model with another {key} in its config"
    if stored.get("head") != present.get("head"):
        return "a model whose head has another pooling or scale"
    if stored.get("adapters") != present["adapters"]:
        return "a model whose adapters have other settings, such as LoRA's alpha or dropout"
    return None


def record_origin(prepared: Model, source: Model, head_settings: Mapping[str, object]) -> None:
    """Note that Benday has made the graph `prepared` from `source`, with a head that these settings decide."""
    if isinstance(prepared, OnnxModel):
        made_from = _structure(source.onnx_graph) if isinstance(source, OnnxModel) else identity_of(source)
        prepared.onnx_graph.origin = Origin(
            _digest([made_from, head_settings]), _structure(prepared.onnx_graph).attributes
        )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _pretrained_identity(source: Pretrained) -> Identity:
    config = {**architecture_of(source.config).defaults, **source.config}
    sentence_modules = [(name, settings) for name, _, settings in modules_of(source)]
    head = {
        "sentence modules": sentence_modules,
        "truncate_dim": source.settings_in(MODEL_SETTINGS).get("truncate_dim") if sentence_modules else None,
        "output scale": None if source.output_scale is None else source.output_scale.astype("float32").tolist(),
    }
    return {
        "architecture": model_type_of(source.config),
        "class": source.config["architectures"][0],
        "config": {key: value for key, value in config.items() if _decides_computation(key, source)},
        "head": _digest(head),
    }


def _decides_computation(key: str, source: Pretrained) -> bool:
    if key == "eos_token_id":  # only a classifier looks for that token, to pool at it
        return source.label_layer is not None
    return key not in DESCRIPTIVE_KEYS and not key.startswith("_")


def _differing_config_key(stored: Identity, present: Identity) -> str | None:
    stored_config, config = stored.get("config", {}), present.get("config", {})
    return next((key for key in sorted({*stored_config, *config}) if stored_config.get(key) != config.get(key)), None)


def _onnx_identity(model: OnnxGraph) -> Identity:
    structure = _structure(model)
    identity = {"graph": structure.wiring, "attributes": structure.attributes}
    if model.origin and model.origin.result == structure.attributes:  # or else it has been edited since
        identity["origin"] = model.origin.digest
    return identity


def _structure(model: OnnxGraph) -> Structure:
    sums = {name: adapter.down for adapter in lora.recorded_adapters(model) for name in adapter.sums}
    sums |= {name: table.parameter for table in token_rows.recorded_tables(model) for name in table.sums}
    return structure_of(model, sums)


def _adapter_settings(model: Model) -> dict[str, object]:
    """Return what decides the effect of the adapters and of the trainable token rows, beside their values."""
    scales = {name: float(scale) for name, scale in model.adapter_scales.items()}
    dropout = float(_adapter_dropout(model)) if scales else 0.0
    return {"scales": scales, "dropout": dropout, "tokens": model.trainable_tokens}


def _adapter_dropout(model: Model) -> float:
    """Return the dropout of a model's adapters. Where they differ, it is the largest."""
    if model.pretrained:
        return model.pretrained.adapter_dropout
    if isinstance(model, ModuleModel):
        return max(adapter.dropout for _, adapter in lora_modules(model.traced.module))
    return max(adapter.dropout for adapter in lora.recorded_adapters(model.to_onnx()))
