"""The files that come with a model: its tokenizer's, and its settings."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.data.vocabularies import tokenizer_from
from benday.formats.hub import WORD_LISTS, Repository, is_on_hub
from benday.formats.onnx.document import Document
from benday.formats.pretrained import TEMPLATE_FILES, TOKENIZER_FILES, VOCABULARIES
from benday.models.pretrained.config import unimplemented
from benday.models.pretrained.sentences import modules_of

TOKENIZER = "tokenizer.json"


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error}. Check the file.") from error


def _settings_in(content: bytes, name: object) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise InputError(f"{str(name)!r} is not a JSON object: {error}. Mend or remove it.") from error


def settings_beside(document: Document, name: str) -> dict[str, Any]:
    """A JSON file such as config.json, or nothing."""
    if document.pretrained:
        return dict(document.pretrained.settings_in(name))
    return _settings_in(_read(path), path) if (path := document.companion(name)) else {}


def _tokenizer_path(document: Document, given: PathLike | None) -> Path | None:
    """That of one of its files."""
    if not given:
        return next(filter(None, map(document.companion, (TOKENIZER, *WORD_LISTS[:2]))), None)
    if is_on_hub(given):
        repository = Repository(str(given))
        named = PurePosixPath(repository.file)
        choices = (
            [named] if named.suffix in (".json", ".txt") else [named / each for each in (TOKENIZER, *WORD_LISTS[:2])]
        )
        repository.fetch_companions(choices[0].parent)
        return repository.fetch(str(next((each for each in choices if str(each) in repository.files), choices[0])))
    inside = [Path(given, each) for each in (TOKENIZER, *WORD_LISTS[:2])]
    return next(filter(Path.is_file, inside), inside[0]) if Path(given).is_dir() else Path(given)


def tokenizer_files(document: Document, given: PathLike | None) -> dict[str, bytes]:
    """Those of the tokenizer that is `given`, or else of the model's own, by their usual names."""
    names = (*TOKENIZER_FILES, *TEMPLATE_FILES, *VOCABULARIES)
    if document.pretrained and not given:
        return {name: content for name, content in document.pretrained.files.items() if name in names}
    if not (path := _tokenizer_path(document, given)):
        return {}
    is_whole = path.name not in WORD_LISTS
    beside = (name for name in names if name != TOKENIZER and not (is_whole and name in VOCABULARIES))
    files = {name: _read(path.with_name(name)) for name in beside if path.with_name(name).is_file()}
    return files | {TOKENIZER if is_whole else path.name: _read(path)}


def tokenizer_in(files: Mapping[str, bytes], config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text of a tokenizer.json, and the tokenizer's own settings."""
    if not files.keys() & {TOKENIZER, *VOCABULARIES}:
        raise InputError(
            "Text needs a tokenizer. Put tokenizer.json beside the model, or give --tokenizer hf://OWNER/REPO."
        )
    settings = (
        _settings_in(files[name], name)
        for name in ("special_tokens_map.json", "tokenizer_config.json")
        if name in files
    )
    own = {key: value for each in settings for key, value in each.items() if value or value is False}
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


def default_prompt(document: Document) -> str:
    """What sentence-transformers puts before each text that it embeds."""
    if not document.pretrained:
        return ""
    settings = settings_beside(document, "config_sentence_transformers.json")
    prompts, name = settings.get("prompts"), settings.get("default_prompt_name")
    prompt = str(prompts.get(str(name), "") if isinstance(prompts, dict) else "")
    if prompt and any(each.get("include_prompt") is False for *_, each in modules_of(document.pretrained)):
        raise unimplemented("The model's pooling has include_prompt = false")
    return prompt
