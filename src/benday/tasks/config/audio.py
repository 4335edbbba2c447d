"""How a model's sound is prepared, from the files that came with it."""

import math
from collections.abc import Mapping
from typing import Any

from benday.base.errors import ModelError
from benday.data.processors.audio import AudioSettings, LogMel, Waveform
from benday.formats.pretrained import Pretrained
from benday.formats.settings_files import json_bytes
from benday.models.generation_record import read_whole_origin
from benday.models.model import Model
from benday.models.pretrained.config import Config
from benday.models.pretrained.registry import architecture_of, trusting

PREPROCESSOR = "preprocessor_config.json"
USUAL_RATE = 16_000
#: A model of waveforms takes any length, but attention's time grows with its square.
LONGEST_WAVEFORM_SECONDS = 60


def takes_audio(model: Model) -> bool:
    """Return whether it is a pretrained model of sound, or an ONNX file that Benday wrote of one."""
    has_input = not model.inputs.keys().isdisjoint(("input_features", "input_values"))
    return has_input and bool(model.pretrained or read_whole_origin(model))


def audio_source(model: Model) -> Pretrained:
    """Return the config and the files of a model of sound."""
    source = model.pretrained or read_whole_origin(model)
    if not source or not takes_audio(model):
        raise ModelError("This needs a model of sound, such as Whisper or wav2vec2, loaded from its safetensors.")
    return source


def _log_mel(given: Mapping[str, Any], config: Config, rate: int) -> LogMel:
    hop, frames = int(given.get("hop_length", 160)), 2 * config["max_source_positions"]
    mel_bins, most_samples = config["num_mel_bins"], frames * hop
    needed = {"feature_size": mel_bins, "chunk_length": most_samples / rate, "dither": 0, "padding_value": 0}
    for key, value in needed.items():
        if given.get(key, value) != value:
            raise ModelError(f"{PREPROCESSOR} has {key} = {given[key]!r:.40}, and this model needs {value:g}. Fix it.")
    return LogMel(rate, most_samples, mel_bins, int(given.get("n_fft", 400)), hop)


def _waveform(given: Mapping[str, Any], config: Config, rate: int) -> Waveform:
    kernels, strides = config["conv_kernel"], config["conv_stride"]
    width = 1 + sum((kernel - 1) * math.prod(strides[:layer]) for layer, kernel in enumerate(kernels))
    normalizes = bool(given.get("do_normalize", True))
    return Waveform(rate, LONGEST_WAVEFORM_SECONDS * rate, normalizes, math.prod(strides), width)


def audio_settings(model: Model) -> AudioSettings:
    source = audio_source(model)
    config = Config(source.config, architecture_of(source.config).defaults)
    with trusting(PREPROCESSOR):
        given = source.settings_in("processor_config.json").get("feature_extractor") or source.settings_in(PREPROCESSOR)
        rate = int(given.get("sampling_rate", USUAL_RATE))
        return (_log_mel if "input_features" in model.inputs else _waveform)(given, config, rate)


def extractor_files(model: Model, has_tokenizer: bool) -> dict[str, bytes]:
    """Return the feature extractor's settings with its class, which transformers cannot guess beside an adapter."""
    source, settings = audio_source(model), audio_settings(model)
    if "feature_extractor" in source.settings_in("processor_config.json"):  # only newer files have it there
        return {}
    family = "Whisper" if isinstance(settings, LogMel) else "Wav2Vec2"
    own: dict[str, Any] = {"feature_extractor_type": f"{family}FeatureExtractor", "sampling_rate": settings.rate}
    if isinstance(settings, LogMel):
        own["feature_size"] = settings.mel_bins
    if has_tokenizer:
        own["processor_class"] = f"{family}Processor"
    return {PREPROCESSOR: json_bytes(own | source.settings_in(PREPROCESSOR))}
