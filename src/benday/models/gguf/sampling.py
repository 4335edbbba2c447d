"""A model's generation settings, as llama.cpp and Ollama name them."""

from collections.abc import Mapping
from typing import Any

#: By transformers' name: llama.cpp's key under general.sampling, Ollama's parameter, and the type of the value.
SAMPLING_NAMES: dict[str, tuple[str, str, type]] = {
    "temperature": ("temp", "temperature", float),
    "top_k": ("top_k", "top_k", int),
    "top_p": ("top_p", "top_p", float),
    "min_p": ("min_p", "min_p", float),
    "repetition_penalty": ("penalty_repeat", "repeat_penalty", float),
}
#: These change a greedy answer, and neither a GGUF file nor a Modelfile has a place for them.
LEFT_OUT = (
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)


def _given(generation: Mapping[str, Any]) -> dict[str, float]:
    """Return the settings that transformers would follow. Without `do_sample`, that is only the penalty."""
    keys = SAMPLING_NAMES if generation.get("do_sample") else ["repetition_penalty"]
    values = {key: generation.get(key) for key in keys}
    return {
        key: SAMPLING_NAMES[key][2](value)
        for key, value in values.items()
        if isinstance(value, int | float) and 0 < value < 2**31
    }


def sampling_metadata(generation: Mapping[str, Any], context_length: int) -> dict[str, float]:
    """Return the file's entries, which llama.cpp takes for its defaults."""
    settings = {SAMPLING_NAMES[key][0]: value for key, value in _given(generation).items()}
    if "penalty_repeat" in settings:  # as in transformers, it is on all earlier tokens
        settings["penalty_last_n"] = context_length
    return {f"general.sampling.{key}": value for key, value in settings.items()}


def ollama_parameters(generation: Mapping[str, Any]) -> dict[str, float]:
    """Return the Modelfile's parameters. Unless it is told otherwise, Ollama penalizes repetition."""
    parameters = {SAMPLING_NAMES[key][1]: value for key, value in _given(generation).items()}
    if "repeat_penalty" in parameters:
        return parameters | {"repeat_last_n": -1}
    return parameters | {"repeat_penalty": 1}
