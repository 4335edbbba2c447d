"""From an ONNX file that Benday wrote of a pretrained model, back to that model with its files."""

from dataclasses import replace

from benday.base.errors import ModelError
from benday.formats.pretrained import Pretrained
from benday.models.generation_record import is_as_written, is_entry_as_written, read_whole_origin
from benday.models.model import Model
from benday.models.onnx.model import OnnxModel
from benday.models.pretrained.building import with_head
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.tokenizer_reading import TOKENIZER
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.config.model_tasks import TASKS
from benday.tasks.config.task_config import KEY, TaskConfig
from benday.tasks.config.writing import with_task_config
from benday.tasks.heads.pretrained import MULTI_LABEL, ROW_HEADS


def restored(model: Model) -> Model:
    """Return the pretrained model with an ONNX file's weights, tokenizer and task, or refuse a file that has none."""
    source = read_whole_origin(model)
    if source is None or not isinstance(model, OnnxModel):
        raise ModelError(
            "The model does not say which pretrained model it is, so it can only be written as ONNX. Benday records "
            "that in each ONNX file that it writes from safetensors or GGUF; version 0.1.0 did so only for a model "
            "that generates. Tune the pretrained model again, with the output that you need."
        )
    if not is_as_written(model.onnx_graph):
        raise ModelError(
            "The model's graph has changed since it was written from a pretrained model, by a new head or by another "
            "tool, so it can only be written as ONNX. Tune the pretrained model again, with the output that you need."
        )
    task_config = TaskConfig.of(model)
    has_files_for_task = is_entry_as_written(model, KEY)
    if not has_files_for_task and task_config.labels:
        source = _with_labels(source, task_config)
    if TOKENIZER not in source.files and not task_config.text:
        source = source.with_files(tokenizer_files(model, None))
    pretrained = with_head(model, source, seed=None, keeps_labels=True)
    return pretrained if has_files_for_task else with_task_config(pretrained, task_config)


def _with_labels(source: Pretrained, task_config: TaskConfig) -> Pretrained:
    """Return the source with the labels for which the ONNX file has been tuned since."""
    labels = task_config.labels[1:] if task_config.has_one_score else task_config.labels
    config = architecture_of(source.config).with_labels(source.config, labels)
    if source.kind in ROW_HEADS:
        problems = {task: problem for problem, task in TASKS.items()}
        config["problem_type"] = MULTI_LABEL if task_config.has_one_score else problems.get(str(task_config.name))
    return replace(source, config=config)
