"""The tokenizer that a model's files describe."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.data.processors.vocabularies import tokenizer_from
from benday.formats.hub import WORD_LISTS
from benday.formats.pretrained import VOCABULARIES
from benday.formats.settings_files import parse_settings

TOKENIZER = "tokenizer.json"


@contextmanager
def as_input() -> Iterator[None]:
    """A file beside an ONNX model, or one that an option names, is the user's input and no part of the model."""
    try:
        yield
    except ModelError as error:
        raise InputError(str(error)) from error


def settings_in(content: bytes, name: object) -> Any:
    with as_input():
        return parse_settings(content, str(name))


def tokenizer_in(files: Mapping[str, bytes], config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the text of a tokenizer.json, and the tokenizer's own settings."""
    if not files.keys() & {TOKENIZER, *VOCABULARIES}:
        raise InputError(
            "Text needs a tokenizer. Put tokenizer.json beside the model, or give "
            f"{option('tokenizer', 'hf://OWNER/REPO')}."
        )
    settings = (
        settings_in(files[name], name) for name in ("special_tokens_map.json", "tokenizer_config.json") if name in files
    )
    own = {key: value for setting in settings for key, value in setting.items() if value or value is False}
    try:
        if TOKENIZER in files:
            return files[TOKENIZER].decode("utf-8-sig"), own
        texts = {name: files[name].decode("utf-8-sig") if name in WORD_LISTS else "" for name in files}
        texts = {name: text.replace("\r\n", "\n") for name, text in texts.items()}
        return tokenizer_from(
            texts, {"tokenizer_class": config.get("tokenizer_class")} | own, config.get("model_type", "bert")
        ), own
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"The tokenizer's files cannot be read ({error!r}). Give the model's own.") from error
