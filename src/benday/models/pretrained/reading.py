"""From a checkpoint's folder to a document. It fetches the config first, and of the rest only what is needed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benday.base.errors import ModelError
from benday.base.folders import MANIFEST, VERSION
from benday.formats.model_folder import CONFIG, WEIGHTS, ModelFolder
from benday.formats.onnx.document import Document
from benday.formats.pretrained import (
    MORE_TEMPLATES,
    PROCESSOR_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARIES,
    Pretrained,
    parsed,
)
from benday.formats.safetensors import read_tensors
from benday.ir.types import Array
from benday.models.pretrained.building import architecture_of, build, class_for, kind_of
from benday.models.pretrained.sentences import MODULES, listed_modules

SENTENCE_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")


def companions_in(folder: ModelFolder) -> dict[str, bytes]:
    has_spare_vocabulary = folder.repository and folder.has("tokenizer.json")
    names = (*TOKENIZER_FILES, *(() if has_spare_vocabulary else VOCABULARIES), *PROCESSOR_FILES, *TEMPLATE_FILES)
    names += ("generation_config.json", *folder.names_in(MORE_TEMPLATES))
    return {name: folder.content(name) for name in names if folder.has(name)}


def notes_in(folder: ModelFolder) -> dict[str, Any]:
    """What Benday left in the manifest, if it wrote the folder."""
    notes: dict[str, Any] = folder.settings(MANIFEST) if folder.has(MANIFEST) else {"version": VERSION}
    is_sound = all(isinstance(notes.get(key, {}), dict) for key in ("feeding", "labels", "files"))
    length = is_sound and notes.get("feeding", {}).get("max_length", 1)
    if notes.get("version") != VERSION or not isinstance(length, int) or length < 1:
        raise ModelError(
            f"The {MANIFEST} of {folder.source!r} is damaged or of a newer version. Upgrade Benday, or delete it."
        )
    return notes


def _cautions(folder: ModelFolder, files: Mapping[str, bytes]) -> Iterator[str]:
    if folder.repository and folder.repository.is_unreachable:
        yield (
            f"{folder.source} cannot be reached, so it is taken to have only the settings that are in the cache: "
            f"{', '.join((CONFIG, *files))}. If another library fetched it, load it once with a connection."
        )


def read_parts(folder: ModelFolder, with_modules: bool = True) -> tuple[Pretrained, dict[str, Array]]:
    if not folder.has(CONFIG):
        raise ModelError(
            f"{folder.source!r} has no {CONFIG} with it, to say what its weights are. Put the model's own there."
        )
    config, files = folder.settings(CONFIG), {}
    architecture_of(config)
    listed = folder.content(MODULES) if with_modules and folder.has(MODULES) else b"[]"
    modules = list(listed_modules(parsed(listed, MODULES)))
    if modules:  # that library takes the bare model, whichever class the config names
        kind = "encoder" if class_for(config, "encoder") else "bare"
        names = (*SENTENCE_FILES, *(f"{place}/{CONFIG}" for _, place in modules))
        files = {name: folder.content(name) for name in names if folder.has(name)}
    else:
        kind = kind_of(config)
    files, notes = files | companions_in(folder), notes_in(folder)
    arrays = folder.weights()  # last, so that a cache which has them has all the rest
    for place in (place for name, place in modules if name == "Dense"):
        arrays |= {f"{place}/{key}": array for key, array in read_tensors(folder.path(f"{place}/{WEIGHTS}")).items()}
    repository = folder.repository if folder.is_root else None
    base = repository.name if repository else str(folder.path(CONFIG).parent)
    revision = repository.revision if repository and repository.revision != "main" else None
    source = Pretrained(base, revision, config, files, notes.get("feeding", {}), kind=kind)
    return replace(
        source, base_digest=notes.get("files", {}).get(WEIGHTS), cautions=(*_cautions(folder, files),)
    ), arrays


def read_checkpoint(folder: ModelFolder) -> Document:
    return replace(build(*read_parts(folder)), path=folder.path(CONFIG))
