"""The task that a model is already for: by what Benday recorded in it, or by its class."""

from dataclasses import replace

from benday.base.names import fresh_name
from benday.formats.pretrained import label_names
from benday.models.generation_record import read_whole_origin
from benday.models.model import Model
from benday.models.pretrained.heads import SPAN_OUTPUTS
from benday.tasks.config.task_config import TaskConfig, earlier_tuning, was_tuned_as_folder
from benday.tasks.heads.head import EMBEDDING
from benday.tasks.heads.pretrained import MULTI_LABEL, REGRESSION, ROW_HEADS, SINGLE_LABEL, label_count
from benday.training.losses.image_text import IMAGE_VECTORS, TEXT_VECTORS

#: By the problem_type of a head for a text or an image, or else by the kind of head.
TASKS = {
    SINGLE_LABEL: "classify",
    MULTI_LABEL: "multi-label",
    REGRESSION: "regress",
    "token-classification": "tag",
    "masked-lm": "masked-lm",
    "causal-lm": "lm",
    "seq2seq-lm": "seq2seq",
    "speech-seq2seq": "transcribe",
    "ctc": "transcribe",
}


def embeds_images_and_texts(model: Model) -> bool:
    """Return whether it is a model such as CLIP, or an ONNX file that Benday wrote of one."""
    return model.outputs.keys() >= {TEXT_VECTORS, IMAGE_VECTORS} and bool(model.pretrained or read_whole_origin(model))


def task_config_for_training(model: Model) -> TaskConfig:
    """Return the task config that training starts from.

    A folder that Benday has tuned goes on with its task and labels, as an ONNX file does.
    """
    if not was_tuned_as_folder(model):
        return TaskConfig.of(model)
    task_config = task_config_for_use(model)
    if not task_config.name and EMBEDDING in model.outputs:
        task_config.name = "embed"
    return task_config


def task_config_for_use(model: Model) -> TaskConfig:
    """Return the task config for prediction and evaluation.

    A pretrained model that names no task has the one that its class is for.
    """
    task_config = TaskConfig.of(model)
    if not task_config.name and model.outputs.keys() >= set(SPAN_OUTPUTS):
        return replace(task_config, name="qa", output=SPAN_OUTPUTS[0])
    if embeds_images_and_texts(model):
        return replace(task_config, name="embed", output=TEXT_VECTORS)
    if task_config.name or not model.pretrained:
        return task_config
    source, count, taken = model.pretrained, label_count(model), set[str]()
    if task_config.has_one_score:
        return replace(task_config, name="classify")
    problem = str(source.config.get("problem_type") or (REGRESSION if count == 1 else SINGLE_LABEL))
    name = (
        "chat"
        if source.kind == "causal-lm" and earlier_tuning(model, None).task == "chat"
        else TASKS.get(problem if source.kind in ROW_HEADS else source.kind)
    )
    labels = [fresh_name(label, taken) for label in label_names(source.config)]
    labels = labels if len(labels) == count else list(map(str, range(count)))
    return replace(task_config, name=name, labels=[] if name == "regress" else labels)
