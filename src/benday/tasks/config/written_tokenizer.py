"""The files with which transformers tokenizes, pads and cuts a text as a task did."""

import json
from collections.abc import Mapping
from typing import Any

from benday.data.chat.template import TOOL_USE_FILE
from benday.data.processors.text import FILE_NAMES, TextSettings
from benday.formats.pretrained import TOKENIZER_CONFIG
from benday.formats.settings_files import json_bytes
from benday.models.model import Model
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.tokenizer_reading import TOKENIZER, tokenizer_in, tokenizer_settings_in
from benday.models.pretrained.writing import source_of
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.config.processors import longest_text

TEMPLATE_FILE = "chat_template.jinja"
#: These tasks read no more of a new text than of those in training. The others go on in further rows, or generate.
TRUNCATING_TASKS = ("classify", "regress", "multi-label", "embed", "seq2seq")
#: These tasks continue a text, for which transformers needs any padding on the left.
CONTINUING_TASKS = ("lm", "chat")


def tokenizer_files_as_used(model: Model, text: TextSettings, task: str | None) -> dict[str, bytes]:
    """Return all of the tokenizer's files, changed where the model's own would give other tokens."""
    source, files = source_of(model), tokenizer_files(model, None)
    tokenizer_json, own = tokenizer_in(files, source.config) if files else "", tokenizer_settings_in(files)
    stored, changes = source.settings_in(TOKENIZER_CONFIG), dict[str, Any]()
    used = text.tokenizer
    fits_its_class = used == tokenizer_json and (TOKENIZER not in source.own_files or TOKENIZER_CONFIG in files)
    if str(own.get("tokenizer_class")).startswith("GPT2Tokenizer"):  # which would leave out SmolLM2's split of digits
        fits_its_class &= (json.loads(used).get("pre_tokenizer") or {}).get("type") == "ByteLevel"

    if task == "tag" and _needs_prefix_space(text):
        used, is_by_setting = _with_prefix_space(used)
        changes["add_prefix_space"] = True  # some of transformers' classes go by this alone
        fits_its_class &= is_by_setting
        files[TOKENIZER] = used.encode()
    if not fits_its_class:  # which would put its own normalizer in the place of this one's
        files[TOKENIZER] = used.encode()
        changes |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": _text_inputs(model)}
        for role, key in FILE_NAMES.items():
            if key not in own and (token := text.special(role)) in text.special_ids:
                changes[key] = text.spelled(token)
    if "pad_token" not in own and (padding := _pad_token(model, text)) is not None:
        changes["pad_token"] = text.spelled(padding)
    if text.pads_left and task and task not in CONTINUING_TASKS:
        changes["padding_side"] = "right"  # transformers counts padding on the left among a text's positions
    limit = longest_text(model)
    was_lowered = "model_max_length" in source.processor_config and stored.get("model_max_length") != limit
    if task in TRUNCATING_TASKS and text.max_length != limit:
        changes["model_max_length"] = text.max_length
    elif was_lowered and limit:
        changes["model_max_length"] = limit
    elif was_lowered:
        stored.pop("model_max_length", None)
    if task == "chat" and text.chat:
        changes |= {key: token for key, token in text.chat["tokens"].items() if key not in own}
        if _template_for_transformers(files, stored) != text.chat["source"]:
            files[TEMPLATE_FILE] = text.chat["source"].encode()
            for older in (TOOL_USE_FILE, "chat_template.json"):  # which transformers would prefer
                files.pop(older, None)

    if stored | changes != source.settings_in(TOKENIZER_CONFIG):
        files[TOKENIZER_CONFIG] = json_bytes(stored | changes)
    return files


def _text_inputs(model: Model) -> list[str]:
    return [name for name in model.inputs if name in ("input_ids", "attention_mask", "token_type_ids")]


def _pad_token(model: Model, text: TextSettings) -> int | None:
    """Return the token to name as the pad token.

    Naming an ordinary token would make it special, so that texts with it would be split in another way.
    """
    source = source_of(model)
    if source.label_layer and architecture_of(source.config).is_decoder_only:  # its head looks for that very id
        return text.special("pad")
    choices = (text.special("pad"), text.special("end"), *text.special_ids)
    return next((token for token in choices if token in text.special_ids), None)


def _needs_prefix_space(text: TextSettings) -> bool:
    """Return whether the task gives a word other tokens than the tokenizer gives it alone."""
    ((row, (start,)),) = text.word_rows(["a"])
    alone = text.ids_of(["a"])[0]
    return bool(alone) and row[start : len(row) - len(text.frame.after)].tolist() != alone


def _with_prefix_space(tokenizer_json: str) -> tuple[str, bool]:
    """Return a tokenizer that puts a space before each word, and whether the setting add_prefix_space says so."""
    parts = json.loads(tokenizer_json)
    splitter = parts.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel":
        return json.dumps(parts | {"pre_tokenizer": splitter | {"add_prefix_space": True}}), True
    # After another way of splitting, that setting would put a space before each part of a word.
    steps = [*filter(None, [parts.get("normalizer")]), {"type": "Prepend", "prepend": " "}]
    return json.dumps(parts | {"normalizer": {"type": "Sequence", "normalizers": steps}}), False


def _template_for_transformers(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> object:
    """Return the chat template that transformers finds. Its tokenizers do not read a chat_template.json."""
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].decode(errors="replace").replace("\r\n", "\n")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template
