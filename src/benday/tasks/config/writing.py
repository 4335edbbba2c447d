"""Writes a task's config into a model, so that every format that the model is saved in says how to prepare inputs.

An ONNX file holds the config in its metadata. A pretrained model's folder holds it in the files that transformers and
sentence-transformers read, and the rest in its manifest. `TaskConfig.of` and `earlier_tuning` read both back.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from benday.base.files import PathLike
from benday.data.processors.image import ImageSettings
from benday.data.processors.text import TextSettings
from benday.formats.onnx.records import write_record
from benday.formats.pretrained import GENERATION_CONFIG, PROCESSOR_FILES, Pretrained
from benday.formats.settings_files import json_bytes
from benday.models.model import Model
from benday.models.pretrained.sentences import MODEL_SETTINGS, TRANSFORMER_SETTINGS
from benday.models.pretrained.writing import require_pretrained, source_of, with_files
from benday.tasks.config.audio import extractor_files, takes_audio
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.config.processors import image_settings, longest_text
from benday.tasks.config.task_config import KEY, VERSION, Prompting, TaskConfig
from benday.tasks.config.written_tokenizer import tokenizer_files_as_used
from benday.tasks.jobs.new_tokens import own_stop_tokens, taught_stop_token

#: The generation settings that older pretrained models keep in their config.json.
GENERATION_KEYS = (
    *("bos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id", "bad_words_ids"),
    *("do_sample", "temperature", "top_k", "top_p", "num_beams", "max_length", "min_length", "min_new_tokens"),
    *("repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens"),
)


def _processor_for(image: ImageSettings) -> dict[str, Any]:
    """Return the config of one of transformers' image processors that takes every step from its settings."""
    final = {"height": image.height, "width": image.width}
    resized = image.resized or list(final.values())
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized[0]} if len(resized) == 1 else dict(zip(final, resized, strict=True)),
        "crop_size": final,
        "do_convert_rgb": image.channels == 3,
        "resample": image.resample,
        "rescale_factor": image.scale,
        "image_mean": image.mean,
        "image_std": image.deviation,
    }


def _generation_config_for(model: Model, task_config: TaskConfig) -> dict[str, bytes]:
    """Return a generation_config.json that stops at the token which the task teaches, unless the model's does."""
    stop = taught_stop_token(task_config)
    if stop is None or stop in (stops := own_stop_tokens(model)):
        return {}
    source = source_of(model)
    settings = source.settings_in(GENERATION_CONFIG)
    if not settings:  # once there is such a file, transformers no longer takes these from the config
        settings = {key: source.config[key] for key in GENERATION_KEYS if source.config.get(key) is not None}
    settings.pop("_from_model_config", None)  # with that, transformers may take them from the config all the same
    return {GENERATION_CONFIG: json_bytes(settings | {"eos_token_id": [*stops, stop]})}


def _sentence_settings_for(source: Pretrained, text: TextSettings, prompting: Prompting) -> dict[str, bytes]:
    settings, of_model = source.settings_in(TRANSFORMER_SETTINGS), source.settings_in(MODEL_SETTINGS)
    files = {TRANSFORMER_SETTINGS: json_bytes(settings | {"max_seq_length": text.max_length})}
    prefixes = {"query": prompting.query_prefix, "document": prompting.document_prefix}
    prompts = dict(of_model.get("prompts") or {}) | {name: own for name, own in prefixes.items() if own is not None}
    if prompts != (of_model.get("prompts") or {}):
        files[MODEL_SETTINGS] = json_bytes(of_model | {"prompts": prompts})
    return files


def with_task_record(model: Model, task_config: TaskConfig) -> Model:
    """Return a copy of the model with the config in its metadata alone, which is enough to run it."""
    model = model.copy()
    optional = ("group_columns", "prompting", "may_abstain")
    record = {key: value for key, value in asdict(task_config).items() if key not in optional or value}
    write_record(model, KEY, VERSION, record)
    return model


def with_task_config(model: Model, task_config: TaskConfig) -> Model:
    """Return a copy of the model that carries the config into every format."""
    model = with_task_record(model, task_config)
    return _with_processor_files(model, task_config) if model.pretrained else model


def with_tokenizer(model: Model, tokenizer: PathLike) -> Model:
    """Return the model with that tokenizer's files, if it carries such files. The task's config has it in any case."""
    return with_files(model, tokenizer_files(model, tokenizer)) if model.pretrained else model


def with_generation_settings(model: Model, settings: Mapping[str, Any]) -> Model | None:
    """Return the model with those generation settings, or None if its own are in a file that is not written again."""
    if not model.pretrained:
        return None
    if not model.pretrained.settings_in(GENERATION_CONFIG):  # they are among all the others of config.json
        keys = (*GENERATION_KEYS, "eos_token_id", "decoder_start_token_id")
        settings = {key: settings[key] for key in keys if key in settings}
    settings = {key: value for key, value in settings.items() if key != "_from_model_config"}
    return with_files(model, {GENERATION_CONFIG: json_bytes(settings)})


def _with_processor_files(model: Model, task_config: TaskConfig) -> Model:
    """Record the task and how it prepared its inputs, in the pretrained model's files or else in its manifest."""
    source, processor_config, files = source_of(model), dict[str, Any](task=task_config.name), {}
    if text := task_config.text:
        processor_config |= {"max_length": text.max_length, "column": text.column, "second_column": text.second_column}
        processor_config["model_max_length"] = longest_text(model)
        files = tokenizer_files_as_used(model, text, task_config.name) | _generation_config_for(model, task_config)
        if task_config.name == "embed" and not task_config.image:
            files |= _sentence_settings_for(source, text, task_config.prompting or Prompting())
    if takes_audio(model):
        files = extractor_files(model, has_tokenizer=task_config.name == "transcribe")
    if image := task_config.image:
        processor_config["image"] = asdict(image)
        usual, has_own = image_settings(model, None), source.files.keys() & set(PROCESSOR_FILES)
        if "pretrained_cfg" not in source.config and (
            not has_own or (usual.height, usual.width) != (image.height, image.width)
        ):
            files |= {"preprocessor_config.json": json_bytes(_processor_for(image))}
    processor_config |= {"labels": task_config.labels, "has_one_score": True} if task_config.has_one_score else {}
    processor_config |= {"label_columns": task_config.label_columns} if task_config.label_columns else {}
    processor_config |= {"group_columns": task_config.group_columns} if task_config.group_columns else {}
    processor_config |= {"may_abstain": True} if task_config.may_abstain else {}
    return require_pretrained(model)[0].with_pretrained(
        replace(source.with_files(files), processor_config=processor_config)
    )
