"""Puts what a pretrained model's files say of its task into its metadata, which is all that an ONNX file has."""

from dataclasses import asdict

from benday.data.chat.template import ChatTemplate
from benday.formats.pretrained import VOCABULARIES
from benday.models.model import Model
from benday.models.pretrained.tokenizer_reading import TOKENIZER, tokenizer_settings_in
from benday.models.pretrained.writing import source_of
from benday.tasks.catalog import all_tasks
from benday.tasks.config.model_tasks import task_config_for_use
from benday.tasks.config.processors import image_settings, text_settings
from benday.tasks.config.prompting import prompting_of
from benday.tasks.config.task_config import KEY, was_tuned_as_folder
from benday.tasks.config.writing import with_task_record
from benday.tasks.heads.head import EMBEDDING


def with_own_task_record(model: Model) -> Model:
    """Return a pretrained model with its task, labels and way of preparing inputs in its metadata."""
    source, task_config = source_of(model), task_config_for_use(model)
    if not task_config.name and EMBEDDING in model.outputs:
        task_config.name, task_config.output = "embed", EMBEDDING
    is_untuned_generator = source.kind in ("causal-lm", "seq2seq-lm") and not was_tuned_as_folder(model)
    if KEY in model.metadata or not task_config.name or is_untuned_generator:
        return model

    if "pixel_values" in model.inputs:
        task_config.image = task_config.image or image_settings(model, None)
    if "input_ids" in model.inputs and source.files.keys() & {TOKENIZER, *VOCABULARIES}:
        usual_length = all_tasks()[task_config.name].data_class.usual_length
        task_config.text = text_settings(model, None, None, None, usual_length)
        if task_config.name == "embed":
            task_config.prompting = prompting_of(model)
        if task_config.name == "chat":
            template = ChatTemplate.among(source.files, tokenizer_settings_in(source.files))
            task_config.text.chat = asdict(template) if template else None
    return with_task_record(model, task_config)
