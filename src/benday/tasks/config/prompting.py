"""What sentence-transformers makes of a text before it embeds it: a default prompt, or a chat template."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from benday.data.chat.template import ChatTemplate
from benday.data.processors.text import TextSettings
from benday.ir.types import INT32, Array
from benday.models.model import Model
from benday.models.pretrained.config import unimplemented
from benday.models.pretrained.sentences import MODEL_SETTINGS, TRANSFORMER_SETTINGS
from benday.models.pretrained.tokenizer_reading import tokenizer_settings_in
from benday.tasks.config.model_files import modules_beside, settings_beside, tokenizer_files
from benday.tasks.config.task_config import Prompting, TaskConfig

PLACEHOLDER = "\ue000"  # a character for private use, which no template has
#: The names of the prompts that sentence-transformers' `encode_query` and `encode_document` look for.
PROMPT_NAMES = ("query",), ("document", "passage", "corpus")


def require_pooled(model: Model, prompt: str) -> None:
    """Refuse a prompt if the model's pooling would leave its tokens out."""
    if prompt and any(module.get("include_prompt") is False for *_, module in modules_beside(model)):
        raise unimplemented("The model's pooling has include_prompt = false")


def prompting_of(model: Model) -> Prompting:
    """Return what an earlier tuning stored in the model, or else what the model's own files say."""
    stored = TaskConfig.of(model)
    if stored.text:
        return stored.prompting or Prompting()
    settings = settings_beside(model, MODEL_SETTINGS)
    prompts = given if isinstance(given := settings.get("prompts"), dict) else {}
    query, document = (
        next((str(prompts[name]) for name in names if prompts.get(name)), None) for names in PROMPT_NAMES
    )
    prompting = Prompting(str(prompts.get(str(settings.get("default_prompt_name"))) or ""))
    prompting = replace(prompting, query_prefix=query, document_prefix=document)
    require_pooled(model, prompting.prompt)

    transformer = settings_beside(model, TRANSFORMER_SETTINGS)
    processing = transformer.get("processing_kwargs") or {}
    if processing not in ({}, *({"chat_template": {"add_generation_prompt": value}} for value in (True, False))):
        raise unimplemented(f"{TRANSFORMER_SETTINGS} has processing_kwargs = {processing!r:.200}")
    modalities = transformer.get("modality_config")
    if not isinstance(modalities, dict) or "message" not in modalities:
        return prompting
    files = tokenizer_files(model, None)
    template = ChatTemplate.among(files, tokenizer_settings_in(files))
    content_format = modalities["message"].get("format") if isinstance(modalities["message"], dict) else None
    if not template or content_format not in ("flat", "structured"):
        raise unimplemented(f"{TRANSFORMER_SETTINGS} has the modality 'message' with no chat template or no format")
    awaits_answer = bool(processing and processing["chat_template"]["add_generation_prompt"])
    return replace(
        prompting, template=asdict(template), has_parts=content_format == "structured", awaits_answer=awaits_answer
    )


def prompted_rows(prompting: Prompting, settings: TextSettings, texts: Sequence[str]) -> tuple[list[Array], int]:
    """Return a row of token ids for each text, and how many were cut off."""
    if not prompting.template:
        return settings.rows([prompting.prompt + text for text in texts])
    template = ChatTemplate(**prompting.template)

    def message(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}] if prompting.has_parts else text}

    def rendered(text: str) -> str:
        system = [message("system", prompting.prompt)] if prompting.prompt else []
        return template.render([*system, message("user", text)], awaits_answer=prompting.awaits_answer)

    # A row that is cut keeps the template's last tokens, since pooling may read only those.
    closing = settings.ids_of([rendered(PLACEHOLDER).rpartition(PLACEHOLDER)[2]])[0][-settings.max_length :]
    rows, cut = [], 0
    for ids in settings.each_ids_of(map(rendered, texts)):
        if len(ids) > settings.max_length:
            cut += 1
            ids = ids[: settings.max_length - len(closing)] + closing
        rows.append(np.array(ids, INT32))
    return rows, cut
