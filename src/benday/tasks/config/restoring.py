"""From an ONNX file that Benday wrote of a pretrained model, back to that model with its files."""

from dataclasses import replace

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import ModelError
from benday.formats.model_folder import CONFIG
from benday.formats.pretrained import HeadKind, Pretrained
from benday.ir.types import FLOAT32, Array
from benday.models.generation_record import is_as_written, is_entry_as_written, read_whole_origin
from benday.models.model import Model
from benday.models.onnx.model import OnnxModel
from benday.models.pretrained.building import with_head
from benday.models.pretrained.registry import architecture_of, class_for
from benday.models.pretrained.tokenizer_reading import TOKENIZER
from benday.tasks.config.model_files import settings_beside, tokenizer_files
from benday.tasks.config.task_config import KEY, TaskConfig
from benday.tasks.config.writing import with_task_config
from benday.tasks.heads.pretrained import MULTI_LABEL, SINGLE_LABEL

#: The head of a file that has no record of one, by its task. A model of images has the head for those instead.
HEADS: dict[str | None, HeadKind] = {
    **dict.fromkeys(("classify", "multi-label"), "sequence-classification"),
    "tag": "token-classification",
    "masked-lm": "masked-lm",
}
TRIAL_TOKENS = 16
TUNE_AGAIN = "Tune the pretrained model again, with the output that you need."


def may_be_of_pretrained(model: Model) -> bool:
    """Return whether it is an ONNX file that records its pretrained model, or that a config.json could describe."""
    if not isinstance(model, OnnxModel):
        return False
    task_config = TaskConfig.of(model)
    has_usual_task = task_config.name in HEADS and bool(task_config.text or task_config.image)
    return has_usual_task or read_whole_origin(model) is not None


def restored(model: Model) -> Model:
    """Return the pretrained model with an ONNX file's weights, tokenizer and task, or refuse a file that has none."""
    source, task_config = read_whole_origin(model), TaskConfig.of(model)
    if source is None or not isinstance(model, OnnxModel):
        return _restored_by_config_beside(model, task_config)
    if not is_as_written(model.onnx_graph):
        raise ModelError(
            "The model's graph has changed since it was written from a pretrained model, by a new head or by another "
            f"tool, so it can only be written as ONNX. {TUNE_AGAIN}"
        )
    if TOKENIZER not in source.files and not task_config.text:
        source = source.with_files(tokenizer_files(model, None))
    if is_entry_as_written(model, KEY):
        return with_head(model, source, seed=None, keeps_labels=True)
    return _for_task(model, source, task_config)


def _for_task(model: Model, source: Pretrained, task_config: TaskConfig) -> Model:
    """Return the pretrained model with the labels and settings of a task, which its own files do not have yet."""
    if task_config.labels:
        labels = task_config.labels[1:] if task_config.has_one_score else task_config.labels
        config = architecture_of(source.config).with_labels(source.config, labels)
        is_multi_label = task_config.has_one_score or task_config.name == "multi-label"
        source = replace(source, config=config | {"problem_type": MULTI_LABEL if is_multi_label else SINGLE_LABEL})
    return with_task_config(with_head(model, source, seed=None, keeps_labels=True), task_config)


def _restored_by_config_beside(model: Model, task_config: TaskConfig) -> Model:
    """Build the model from the config.json beside a file that has no record of its own, and check that they agree."""
    config, kind = settings_beside(model, CONFIG), HEADS.get(task_config.name)
    if not config or not kind:
        remedy = f"If it was tuned from safetensors, put that model's {CONFIG} beside it." if kind else TUNE_AGAIN
        raise ModelError(f"The model does not say which pretrained model it is, which this format needs. {remedy}")
    mismatch = f"The {CONFIG} beside the model does not describe it"
    source = Pretrained(CONFIG, None, config, {}, kind="image-classification" if task_config.image else kind)
    if not class_for(config, source.kind):
        raise ModelError(f"{mismatch}, since that architecture has no such head. Put the right one there.")
    try:
        pretrained = _for_task(model, source, task_config)
    except ModelError as error:
        raise ModelError(f"{mismatch}, or Benday did not build it from safetensors: {error}") from error
    if pretrained.inputs.keys() != model.inputs.keys() or not _have_same_logits(model, pretrained, task_config):
        raise ModelError(f"{mismatch}: the two give other logits. Put the right one there.")
    return pretrained


def _have_same_logits(model: Model, pretrained: Model, task_config: TaskConfig) -> bool:
    random, batch = np.random.default_rng(0), dict[str, Array]()
    if image := task_config.image:
        batch["pixel_values"] = random.normal(size=(1, image.channels, image.height, image.width)).astype(FLOAT32)
    if text := task_config.text:
        ids = random.integers(text.vocabulary_size, size=min(TRIAL_TOKENS, text.max_length // 2))
        ids = np.array([[*text.frame.before, *ids, *text.frame.after]])
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    batch = {name: array for name, array in batch.items() if name in model.inputs}
    expected, found = Runner(model).run(batch)[task_config.output], Runner(pretrained).run(batch)["logits"]
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max())
