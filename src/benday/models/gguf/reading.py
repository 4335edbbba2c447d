"""From a GGUF file to the config, tokenizer files and weights that a transformers folder of the model would have."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benday.base.errors import ModelError
from benday.formats.gguf.locating import part_names
from benday.formats.gguf.reading import GgufTensor, read_gguf
from benday.formats.gguf.tokenizer_files import FileVocabulary
from benday.formats.model_folder import ModelFolder
from benday.formats.pretrained import GENERATION_CONFIG, Pretrained
from benday.formats.settings_files import json_bytes
from benday.ir.encodings import EncodedMatrix
from benday.ir.types import Array
from benday.models.gguf.layout import DRAFT_LAYERS, ROPE_FACTORS, GgufLayout, unimplemented_in_file
from benday.models.gguf.mapping import config_from_gguf, layout_of, tensor_mapping_of
from benday.models.gguf.sampling import SAMPLING_NAMES
from benday.models.gguf.tensors import floats_in

#: Beside the layout's own, the settings that `config_from_gguf` follows or checks, or that change no result.
UNDERSTOOD_SETTINGS = {
    *("vocab_size", "feed_forward_length", "final_logit_softcapping"),
    *("attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("attention.sliding_window", "attention.sliding_window_pattern"),
    *("rope.dimension_count", "rope.freq_base", "rope.freq_base_swa", "rope.scale_linear", "rope.scaling.type"),
    *("rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.finetuned"),
    *("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"),
    "rope.local.freq_base",  # Ollama's name for rope.freq_base_swa
}
#: What Benday does for further settings. Any that is in neither table must be zero.
IMPLEMENTED_VALUES = {"attention.causal": True, "rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
#: So much of each tensor goes into the digest by which an adapter recognizes its base.
SAMPLED_BYTES = 4096


def gguf_paths(folder: ModelFolder) -> list[Path]:
    """Return the GGUF file that `folder` names, or all its parts if it is split."""
    assert folder.named_file is not None
    return [folder.path(name) for name in part_names(folder.named_file)]


def read_gguf_parts(folder: ModelFolder) -> tuple[Pretrained, dict[str, Array | EncodedMatrix]]:
    """Return the settings and weights of the GGUF file that `folder` names. Quantized weights stay in their blocks."""
    paths = gguf_paths(folder)
    metadata, tensors = read_gguf(paths)
    if metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{folder.source!r} is an adapter for llama.cpp, which does not say where its base is. Give the adapter's "
            "PEFT folder, or the merged model."
        )
    digest = _digest(tensors)
    rope_factors = floats_in(ROPE_FACTORS, tensors.pop(ROPE_FACTORS)) if ROPE_FACTORS in tensors else None
    config = config_from_gguf(metadata, {name: tensor.shape for name, tensor in tensors.items()}, rope_factors)
    layout = layout_of(config)
    _refuse_unknown_settings(metadata, layout)
    try:
        vocabulary = FileVocabulary(metadata)
        files = vocabulary.files(metadata[f"{layout.name}.context_length"])
        implied_generation_config = vocabulary.generation_config() | _sampling_settings(metadata)
        generation_config = _recorded(metadata, "generation_config") or implied_generation_config
        processor_config = _recorded(metadata, "processor_config")
        if not isinstance(length := processor_config.get("max_length", 1), int) or length < 1:
            raise ValueError(f"its max_length is {length!r:.20}")
        weights = tensor_mapping_of(config).weights_in(_without_draft_layers(tensors, metadata, config))
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise ModelError(
            f"The metadata of {folder.source!r} is incomplete or malformed ({error!r}). Download it again."
        ) from error
    special_ids = vocabulary.special_ids
    config |= {f"{role}_token_id": special_ids.get(role) for role in ("bos", "eos", "pad")}
    files[GENERATION_CONFIG] = json_bytes(generation_config)
    base = folder.source if folder.repository else str(paths[0])
    return Pretrained(base, None, config, files, processor_config, base_digest=digest, kind="causal-lm"), weights


def _without_draft_layers(
    tensors: Mapping[str, GgufTensor], metadata: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, GgufTensor]:
    """Leave out the last layers of a file, if they only draft tokens for speculative decoding."""
    count = metadata.get(f"{metadata['general.architecture']}.{DRAFT_LAYERS}", 0)
    drafting = tuple(f"blk.{config['num_hidden_layers'] + layer}." for layer in range(count))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(drafting)}


def _recorded(metadata: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return settings that Benday has recorded as JSON, if it wrote the file."""
    return dict(json.loads(metadata.get(f"benday.{name}", "{}")))


def _sampling_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's defaults for sampling, as generation_config.json has them."""
    keys = {name: f"general.sampling.{key}" for name, (key, *_) in SAMPLING_NAMES.items()}
    settings = {name: metadata[key] for name, key in keys.items() if key in metadata}
    return settings | {"do_sample": True} if settings.get("temperature") else settings


def _refuse_unknown_settings(metadata: Mapping[str, Any], layout: GgufLayout) -> None:
    understood = {*UNDERSTOOD_SETTINGS, *layout.settings.values(), *layout.other_settings}
    for key, value in metadata.items():
        architecture, _, setting = key.partition(".")
        if architecture == layout.name and setting not in understood and value != IMPLEMENTED_VALUES.get(setting, 0):
            raise unimplemented_in_file(key, value)


def _digest(tensors: Mapping[str, GgufTensor]) -> str:
    """Return a hash of the start of each tensor, which any tuning or other quantization changes."""
    summary = hashlib.sha256()
    for name in sorted(tensors):
        summary.update(tensors[name].content[:SAMPLED_BYTES].data)
    return summary.hexdigest()
