"""From a checkpoint's folder to a model. It fetches the config first, and of the rest only what is needed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benday.base.errors import ModelError
from benday.base.folders import MANIFEST, VERSION
from benday.formats.model_folder import ADAPTER_CONFIG, CONFIG, WEIGHTS, ModelFolder
from benday.formats.pretrained import (
    GENERATION_CONFIG,
    MORE_TEMPLATES,
    PROCESSOR_FILES,
    SENTENCEPIECE_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VIDEO_PROCESSOR,
    VOCABULARIES,
    HeadKind,
    Pretrained,
)
from benday.formats.safetensors import read_tensors
from benday.ir.encodings import EncodedMatrix
from benday.ir.types import Array
from benday.models.gguf.reading import read_gguf_parts
from benday.models.gguf.tensors import unused_tensor
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.building import StateDict, build
from benday.models.pretrained.multimodal import is_multimodal, split_towers, text_config_of
from benday.models.pretrained.registry import architecture_of, class_for, kind_of
from benday.models.pretrained.sentences import MODULES, SENTENCE_FILES, listed_modules

#: The keys of a manifest whose values are objects.
MANIFEST_OBJECTS = ("feeding", "labels", "files", "base_location", "quantization")


def processor_files_in(folder: ModelFolder) -> dict[str, bytes]:
    """Return the files of its tokenizer, its processor and its generation settings."""
    # A tokenizer.json has the word lists in it, but converters to other formats need the SentencePiece model.
    vocabularies = SENTENCEPIECE_FILES if folder.repository and folder.has("tokenizer.json") else VOCABULARIES
    names = (*TOKENIZER_FILES, *vocabularies, *PROCESSOR_FILES, *TEMPLATE_FILES, GENERATION_CONFIG)
    names += ("normalizer.json", VIDEO_PROCESSOR)
    return {name: folder.content(name) for name in (*names, *folder.names_in(MORE_TEMPLATES)) if folder.has(name)}


def checked_manifest(folder: ModelFolder) -> dict[str, Any]:
    """Return what Benday recorded, if it wrote the folder, after checking the files against that."""
    notes: dict[str, Any] = folder.settings(MANIFEST) if folder.has(MANIFEST) else {"version": VERSION}
    is_sound = notes.get("version") == VERSION and all(isinstance(notes.get(key, {}), dict) for key in MANIFEST_OBJECTS)
    length = notes.get("feeding", {}).get("max_length", 1) if is_sound else None
    if not isinstance(length, int) or length < 1:
        raise ModelError(
            f"The {MANIFEST} of {folder.source!r} is damaged or of a newer version. Upgrade Benday, or delete it."
        )
    folder.require_as_written(notes.get("files", {}))
    return notes


def _warnings(folder: ModelFolder, files: Mapping[str, bytes]) -> Iterator[str]:
    if folder.repository and folder.repository.is_unreachable:
        yield (
            f"{folder.source} cannot be reached, so it is taken to have only the settings that are in the cache: "
            f"{', '.join((CONFIG, *files))}. If another library fetched it, load it once with a connection."
        )


def _modules_in(folder: ModelFolder | None) -> list[tuple[str, str]]:
    return list(listed_modules(folder.settings(MODULES))) if folder and folder.has(MODULES) else []


def _sentence_files(folder: ModelFolder, modules: list[tuple[str, str]]) -> dict[str, bytes]:
    names = (*SENTENCE_FILES, *(f"{place}/{CONFIG}" for _, place in modules))
    return {name: folder.content(name) for name in names if folder.has(name)}


def _dense_weights(
    modules: list[tuple[str, str]], modules_from: ModelFolder | None, folder: ModelFolder
) -> dict[str, Array]:
    """Return the weights of sentence-transformers' dense layers, from `modules_from` or else from `folder`."""
    arrays: dict[str, Array] = {}
    for place in (place for name, place in modules if name == "Dense"):
        weights = f"{place}/{WEIGHTS}"
        owner = modules_from if modules_from and modules_from.has(weights) else folder
        arrays |= {f"{place}/{key}": array for key, array in read_tensors(owner.path(weights)).items()}
    return arrays


def can_build(folder: ModelFolder) -> bool:
    """Return whether Benday implements the model that a config describes. No weights are fetched to find out."""
    if folder.has(ADAPTER_CONFIG):
        return True
    if not folder.has(CONFIG):
        return False
    for name in filter(folder.has, (CONFIG, MODULES)):
        folder.path(name)  # a failed download is an error, and no reason to take another model
    try:
        architecture_of(config := text_config_of(folder.settings(CONFIG)))
        if not _modules_in(folder):
            kind_of(config)
    except ModelError:
        return False
    return True


def read_parts(
    folder: ModelFolder, modules_from: ModelFolder | None
) -> tuple[Pretrained, dict[str, Array | EncodedMatrix]]:
    """Return a checkpoint's settings and weights, with the sentence-transformers modules of `modules_from`."""
    if folder.is_gguf:
        return _parts_from_gguf(folder, modules_from)
    notes = checked_manifest(folder)
    if not folder.has(CONFIG):
        raise ModelError(
            f"{folder.source!r} has no {CONFIG} with it, to say what its weights are. Put the model's own there."
        )
    whole_config, files = folder.settings(CONFIG), {}
    whole_config.pop("_name_or_path", None)  # a path on the machine that saved it
    architecture = architecture_of(config := text_config_of(whole_config))
    config = architecture.respelled(config)
    modules = _modules_in(modules_from)
    if modules_from and modules:  # that library takes the base model, whichever class the config names
        kind: HeadKind = "encoder" if class_for(config, "encoder") else "base"
        files = _sentence_files(modules_from, modules)
    else:
        kind = kind_of(config)
    files |= processor_files_in(folder)
    # The weights come last, so that a cache which has them has all the rest.
    tensors, towers = folder.weights(), None
    if is_multimodal(whole_config):
        tensors, towers = split_towers(whole_config, kind_of(config), tensors)
        # Its classes have defaults of their own, but a head that the file lacks can only be tied.
        if "tie_word_embeddings" not in whole_config and not any("lm_head." in name for name in tensors):
            config["tie_word_embeddings"] = True
    if architecture.expert_files:
        tensors = architecture.expert_files.read(tensors)
    weights: dict[str, Array | EncodedMatrix] = {**tensors, **_dense_weights(modules, modules_from, folder)}
    repository = folder.repository if folder.is_root else None
    base = repository.name if repository else str(folder.path(CONFIG).parent)
    revision = repository.revision if repository and repository.revision != "main" else None
    digest, load_warnings = notes.get("files", {}).get(WEIGHTS), tuple(_warnings(folder, files))
    processor_config = notes.get("feeding", {})
    return Pretrained(
        base,
        revision,
        config,
        files,
        processor_config,
        base_digest=digest,
        load_warnings=load_warnings,
        towers=towers,
        kind=kind,
    ), weights


def _parts_from_gguf(
    folder: ModelFolder, modules_from: ModelFolder | None
) -> tuple[Pretrained, dict[str, Array | EncodedMatrix]]:
    """Return a GGUF file's parts. Only an adapter can bring modules: the files beside a GGUF file are not its own."""
    source, weights = read_gguf_parts(folder)
    if modules_from and not modules_from.is_gguf and (modules := _modules_in(modules_from)):
        source = replace(source, kind="base", files={**source.files, **_sentence_files(modules_from, modules)})
        weights |= _dense_weights(modules, modules_from, modules_from)
    return source, weights


def read_pretrained(folder: ModelFolder) -> ModuleModel:
    source, arrays = read_parts(folder, modules_from=folder)
    return _build_from_gguf(source, StateDict(arrays)) if folder.is_gguf else build(source, StateDict(arrays))


def _build_from_gguf(source: Pretrained, state: StateDict) -> ModuleModel:
    """Build the model, and refuse a file with a tensor that it leaves unused, since llama.cpp may use that."""
    try:
        model = build(source, state)
    except ModelError as error:  # the file has no config.json for the user to look into
        raise ModelError(str(error).replace(CONFIG, "the GGUF file's metadata")) from error
    assert model.pretrained is not None
    spare = architecture_of(source.config).spare_weights
    if unused := [name for name in model.pretrained.unused if not (spare and re.search(spare, name))]:
        raise unused_tensor(min(unused))
    return model
