"""Reads large text data once. A later run with the same data, model files and options takes the result as it is."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from typing import Any, cast

import numpy as np

from benday.base.options import option
from benday.base.progress import activity
from benday.data.caching import token_cache
from benday.data.collation.dataset import Dataset
from benday.data.collation.groups import GroupDataset
from benday.data.collation.text_inputs import TextInputs, takes_text
from benday.data.collation.texts import TextDataset
from benday.data.finding.source import DataSource
from benday.data.tables.formats import formats_by_suffix
from benday.formats.hub import FILES_BESIDE, VOCABULARY_FILES
from benday.ir.arrays import digest_of_arrays
from benday.models.model import Model
from benday.runtime.compiling.compile_cache import source_digest
from benday.tasks.catalog import all_tasks
from benday.tasks.config.audio import takes_audio
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.reading.reader import Reader

#: Less data is tokenized in a few seconds.
FEWEST_CACHED_BYTES = 2 << 20
#: The fields of a `Reader` that are neither its options nor what it has fitted.
NOT_STATE = ("model", "task", "task_config", "notes")


def read_through_cache(reader: Reader, source: DataSource, read: Callable[[], Dataset]) -> Dataset:
    """Return what `read` would, and leave the reader as that would."""
    key = _key_of(reader, source)
    if key is None:
        return read()
    with token_cache.CACHE.one_at_a_time(key, "Waiting for another process to tokenize the same data"):
        entry = token_cache.load(key)
        if entry is None:
            file_states, note_count = _file_states(source), len(reader.notes)
            dataset = read()
            is_of_texts = isinstance(dataset, TextDataset | GroupDataset) and not reader.task.data.has_images
            if not is_of_texts or _file_states(source) != file_states:
                return dataset
            _ = dataset.groups  # the validation split needs them, and they are stored with the dataset
            token_cache.store(key, (dataset, _state_of(reader), reader.notes[note_count:]))
            return dataset
    dataset, state, notes = cast(tuple[Dataset, Any, list[str]], entry)
    _restore(reader, state)
    reader.notes += notes
    return dataset


def _file_states(source: DataSource) -> list[tuple[int, int]]:
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in source.paths]


def _state_of(reader: Reader) -> dict[str, dict[str, Any]]:
    """Return all that reading depends on or changes, apart from the model and the files."""
    return {
        "reader": {name: value for name, value in vars(reader).items() if name not in NOT_STATE},
        "task config": vars(reader.task_config),
        "task data": {
            name: value
            for name, value in vars(reader.task.data).items()
            if name not in ("task_config", "options", "teacher")
        },
    }


def _restore(reader: Reader, state: dict[str, dict[str, Any]]) -> None:
    if (task := state["task config"]["name"]) != reader.task_config.name:
        reader.choose(task)
    vars(reader).update(state["reader"])
    vars(reader.task_config).update(state["task config"])
    vars(reader.task.data).update(state["task data"])


def _key_of(reader: Reader, source: DataSource) -> str | None:
    """Return a digest of all that decides the result, or None if that is not to be cached."""
    if reader.task.samples_its_batches or takes_audio(reader.model) or reader.task.data.has_images:
        return None  # a user's functions, or other files, decide too
    if not source.paths or source.is_folder or source.is_arrays or not takes_text(reader.model.inputs):
        return None
    if sum(size for size, _ in _file_states(source)) < FEWEST_CACHED_BYTES or not (own_source := source_digest()):
        return None
    readers = (*all_tasks().values(), *formats_by_suffix().values())
    if any(not known.__module__.startswith("benday.") for known in readers):
        return None  # nothing tells when a plugin's code has changed
    summary, options = hashlib.sha256(), reader.task.data.options
    versions = [own_source, *map(version, ("tokenizers", "jinja2"))]
    given_tokenizer = tokenizer_files(reader.model, reader.tokenizer)
    described = [versions, source.name, option("text"), _state_of(reader), _described(reader.model), given_tokenizer]
    summary.update(
        ascii(_plain([*described, options.query_prefix, options.document_prefix, options.train_vision])).encode()
    )
    with activity(f"Checking whether {source.name} has changed"):
        for path in source.paths:
            with path.open("rb") as file:
                summary.update(ascii(str(path)).encode() + hashlib.file_digest(file, "sha256").digest())
    return summary.hexdigest()[:32]


def _described(model: Model) -> list[Any]:
    """Return all that reading looks up in a model, which is everything but the values of its weights."""
    files: list[Any]
    if model.pretrained:
        files = [model.pretrained.config, model.pretrained.files, model.pretrained.processor_config]
    else:
        beside = filter(None, map(model.file_beside, (*FILES_BESIDE, *VOCABULARY_FILES)))
        files = [{path.name: path.read_bytes() for path in beside}, model.tensor_names]
    shapes = {name: array.shape for name, array in model.arrays.items()}
    return [files, model.inputs, shapes, model.head_kind, model.max_positions, model.metadata]


def _plain(value: Any) -> Any:
    """Return the value as lists and scalars whose `ascii` is the same in every process."""
    if isinstance(value, bytes | str):
        return hashlib.sha256(value if isinstance(value, bytes) else value.encode(errors="surrogatepass")).hexdigest()
    if isinstance(value, Mapping):
        return [[_plain(key), _plain(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray):
        return digest_of_arrays([value])
    if is_dataclass(value):
        return [_plain(getattr(value, member.name)) for member in fields(value)]
    return _plain(vars(value)) if isinstance(value, TextInputs) else value
