"""The files that come with a model: its tokenizer's, and its settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from benday.base.files import PathLike
from benday.formats.hub import Repository, is_on_hub
from benday.formats.pretrained import (
    MORE_TEMPLATES,
    SENTENCEPIECE_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARIES,
    is_template_file,
    label_names,
)
from benday.formats.settings_files import read_small_file
from benday.models.generation_record import read_whole_origin
from benday.models.model import Model
from benday.models.pretrained.sentences import MODULES, SentenceModule, listed_modules, modules_of
from benday.models.pretrained.tokenizer_reading import TOKENIZER, as_input, settings_in

#: Any of these stands for a tokenizer. The first that is there is taken.
MAIN_FILES = (TOKENIZER, "vocab.txt", "vocab.json", *SENTENCEPIECE_FILES)


def _read(path: Path) -> bytes:
    with as_input():
        return read_small_file(path)


def settings_beside(model: Model, name: str) -> dict[str, Any]:
    """Return the contents of a JSON file that came with the model, such as config.json, or {} if there is none."""
    if model.pretrained:
        return dict(model.pretrained.settings_in(name))
    return dict(settings_in(_read(path), path)) if (path := model.file_beside(name)) else {}


def published_labels(model: Model) -> list[str]:
    """Return the classes that the model's config.json names, in the order of its logits."""
    return label_names(settings_beside(model, "config.json"))


def modules_beside(model: Model) -> list[SentenceModule]:
    """Return the sentence-transformers modules that follow the model, if it came with any."""
    if model.pretrained:
        return modules_of(model.pretrained)
    entries = settings_in(_read(path), path) if (path := model.file_beside(MODULES)) else []
    return [(name, place, settings_beside(model, f"{place}/config.json")) for name, place in listed_modules(entries)]


def _tokenizer_path(model: Model, given: PathLike | None) -> Path | None:
    """Return the path of one of the tokenizer's files, after fetching them if they are on the hub."""
    if not given:
        return next(filter(None, map(model.file_beside, MAIN_FILES)), None)
    if is_on_hub(given):
        repository = Repository(str(given))
        named = PurePosixPath(repository.file)
        choices = (
            [named] if named.suffix in (".json", ".txt", ".model", ".spm") else [named / name for name in MAIN_FILES]
        )
        repository.fetch_files_beside(choices[0].parent)
        for name in SENTENCEPIECE_FILES:
            if (file := str(choices[0].parent / name)) in repository.files:
                repository.fetch(file)
        return repository.fetch(
            str(next((choice for choice in choices if str(choice) in repository.files), choices[0]))
        )
    inside = [Path(given, name) for name in MAIN_FILES]
    return next(filter(Path.is_file, inside), inside[0]) if Path(given).is_dir() else Path(given)


def _of_tokenizer(files: Mapping[str, bytes]) -> dict[str, bytes]:
    names = (*TOKENIZER_FILES, *VOCABULARIES)
    return {name: content for name, content in files.items() if name in names or is_template_file(name)}


def tokenizer_files(model: Model, given: PathLike | None) -> dict[str, bytes]:
    """Return the files of the tokenizer that is `given`, or else of the model's own, by their usual names."""
    if model.pretrained and not given:
        return _of_tokenizer(model.pretrained.files)
    if not (path := _tokenizer_path(model, given)):
        origin = read_whole_origin(model)
        return _of_tokenizer(origin.files) if origin else {}
    is_whole = path.name not in VOCABULARIES
    # A tokenizer under another name may lie beside the SentencePiece model of a different one.
    vocabularies: Sequence[str] = ()
    if not is_whole:
        vocabularies = VOCABULARIES
    elif path.name == TOKENIZER:
        vocabularies = SENTENCEPIECE_FILES
    templates = (f"{MORE_TEMPLATES}/{template.name}" for template in (path.parent / MORE_TEMPLATES).glob("*.jinja"))
    beside = [name for name in (*TOKENIZER_FILES, *TEMPLATE_FILES, *vocabularies, *templates) if name != TOKENIZER]
    files = {name: _read(path.parent / name) for name in beside if (path.parent / name).is_file()}
    return files | {TOKENIZER if is_whole else path.name: _read(path)}
