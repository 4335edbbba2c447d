"""The tokenizer that a model's files describe."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.formats.pretrained import TARGET_SENTENCEPIECE, VOCABULARIES
from benday.formats.settings_files import parse_settings
from benday.formats.vocabularies import for_targets, tokenizer_from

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


@contextmanager
def _reading_tokenizer() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"The tokenizer's files cannot be read ({error!r}). Give the model's own.") from error


def tokenizer_settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the settings that a tokenizer has beside its vocabulary."""
    settings = (
        settings_in(files[name], name) for name in ("special_tokens_map.json", "tokenizer_config.json") if name in files
    )
    return {key: value for setting in settings for key, value in setting.items() if value or value == 0}


def tokenizer_in(files: Mapping[str, bytes], config: Mapping[str, Any]) -> str:
    """Return the text of the tokenizer.json among those files, or of one that is made of the others."""
    if not files.keys() & {TOKENIZER, *VOCABULARIES}:
        raise InputError(
            "Text needs a tokenizer. Put tokenizer.json beside the model, or give "
            f"{option('tokenizer', 'hf://OWNER/REPO')}."
        )
    own = {"tokenizer_class": config.get("tokenizer_class")} | tokenizer_settings_in(files)
    with _reading_tokenizer():
        if TOKENIZER in files:
            return files[TOKENIZER].decode("utf-8-sig")
        return tokenizer_from(files, own, config.get("model_type", "bert"))


def target_tokenizer_in(files: Mapping[str, bytes], tokenizer_json: str) -> str | None:
    """Return the text of a tokenizer.json for a translation's targets, if they are split in another way."""
    with _reading_tokenizer():
        return for_targets(tokenizer_json, files[TARGET_SENTENCEPIECE]) if TARGET_SENTENCEPIECE in files else None
