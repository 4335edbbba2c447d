"""Versioned JSON in a model's metadata. docs/reference/stored-formats.md describes each entry."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from benday.base.errors import ModelError
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.protos import replace_all


class HasMetadata(Protocol):
    """A model whose metadata entries can be read and set."""

    @property
    def metadata(self) -> Mapping[str, str]: ...

    def set_metadata(self, key: str, value: str) -> None: ...


@contextmanager
def trusting(key: str) -> Iterator[None]:
    """Report the errors of a block that uses the record `key` unchecked as damaged metadata."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ModelError(f"The model's {key} metadata is damaged ({error!r}). Delete that entry.") from error


def read_record(model: HasMetadata, key: str, version: int, default: Any = None) -> Any:
    if key not in (entries := model.metadata):
        return default
    with trusting(key):
        record = json.loads(entries[key])
        if (stored := record.pop("version")) > version:
            raise ModelError(f"The model's {key} metadata has version {stored}. Upgrade Benday.")
    return record


def write_record(model: HasMetadata, key: str, version: int, record: Mapping[str, Any]) -> None:
    model.set_metadata(key, json.dumps({"version": version, **record}))


def remove_record(onnx_graph: OnnxGraph, key: str) -> None:
    replace_all(
        onnx_graph.skeleton.metadata_props, (prop for prop in onnx_graph.skeleton.metadata_props if prop.key != key)
    )
