"""What an ONNX file keeps of the checkpoint that it came from, so that it can be built again."""

import base64
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import get_args

import numpy as np

from benday.formats.onnx.editing import switch_to_inference
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.records import HasMetadata, read_record, trusting, write_record
from benday.formats.pretrained import GENERATION_CONFIG, HeadKind, Pretrained
from benday.models.onnx.lora import merge_adapters

KEY, VERSION = "benday.generation", 1
#: This record has all else that the other formats need, for any head. Older files lack it.
FILES_KEY, FILES_VERSION = "benday.pretrained", 1
#: The heads that generate, each with the word that the record has for it.
STORED_KINDS: dict[HeadKind, str] = {"causal-lm": "next", "seq2seq-lm": "translation"}


def _graph_digest(source: OnnxGraph) -> str:
    """Adapters and marks for training are left out, since building again puts those back."""
    onnx_graph = source.copy()
    switch_to_inference(onnx_graph)
    merge_adapters(onnx_graph, onnx_graph.arrays.__getitem__)
    return onnx_graph.wiring_digest + onnx_graph.attributes_digest


def _digests(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: hashlib.sha256(value.encode()).hexdigest() for key, value in metadata.items()}


def write_origin(onnx_graph: OnnxGraph, source: Pretrained) -> None:
    graph_digest = _graph_digest(onnx_graph)
    description = {
        "kind": source.kind,
        "config": source.config,
        "files": {name: _packed(content) for name, content in source.files.items()},
        "buffers": {
            name: [array.dtype.name, array.shape, _packed(array.tobytes())] for name, array in source.buffers.items()
        },
        "feeding": source.processor_config,
        "output_scale": None if source.output_scale is None else source.output_scale.tolist(),
        "graph": graph_digest,
        "metadata": _digests(onnx_graph.metadata),
    }
    write_record(onnx_graph, FILES_KEY, FILES_VERSION, description)
    if source.kind in STORED_KINDS:
        settings = source.files.get(GENERATION_CONFIG, b"").decode(errors="replace") or None
        record = {"kind": STORED_KINDS[source.kind], "config": source.config, "settings": settings}
        write_record(onnx_graph, KEY, VERSION, record | {"graph": graph_digest, "may_round": True})


def read_origin(model: HasMetadata) -> Pretrained | None:
    """Return the config and the generation settings of the pretrained model that an ONNX file was written from."""
    if not (record := read_record(model, KEY, VERSION)):
        return None
    with trusting(KEY):
        files = {GENERATION_CONFIG: record["settings"].encode()} if record["settings"] else {}
        kind = {stored: kind for kind, stored in STORED_KINDS.items()}[record["kind"]]
        return Pretrained(KEY, None, dict(record["config"]), files, kind=kind)


def is_recorded_as_exact(model: HasMetadata) -> bool:
    """Return whether it is an ONNX file that does not let generation round activations or the KV cache."""
    record = read_record(model, KEY, VERSION)
    return bool(record) and not record.get("may_round")


def is_as_written(onnx_graph: OnnxGraph) -> bool:
    """Return whether it still computes what its origin's config says. Metadata outlives an edit of the graph."""
    record = read_record(onnx_graph, KEY, VERSION) or read_record(onnx_graph, FILES_KEY, FILES_VERSION, {})
    return bool(record.get("graph") == _graph_digest(onnx_graph))


def read_whole_origin(model: HasMetadata) -> Pretrained | None:
    """Return as much as the file has kept of its pretrained model, with the tokenizer's files if it has those."""
    if not (record := read_record(model, FILES_KEY, FILES_VERSION)):
        return read_origin(model)
    with trusting(FILES_KEY):
        files = {_inside_folder(name): _unpacked(packed) for name, packed in record["files"].items()}
        source = Pretrained(
            FILES_KEY, None, dict(record["config"]), files, dict(record["feeding"]), kind=record["kind"]
        )
        if source.kind not in get_args(HeadKind):
            raise ValueError(f"There is no head {source.kind!r}")
        buffers = {
            name: np.frombuffer(_unpacked(packed), dtype).reshape(shape)
            for name, (dtype, shape, packed) in record["buffers"].items()
        }
        scale = None if record["output_scale"] is None else np.array(record["output_scale"], float)
        return replace(source, buffers=buffers, output_scale=scale)


def is_entry_as_written(model: HasMetadata, key: str) -> bool:
    """Return whether an entry of the metadata is still the one that the origin's files were written for."""
    record = read_record(model, FILES_KEY, FILES_VERSION, {"metadata": {}})
    with trusting(FILES_KEY):
        return bool(record["metadata"].get(key) == _digests(model.metadata).get(key))


def _inside_folder(name: str) -> str:
    """Return the name of a file, which must not lead out of the folder that it will be written into."""
    path = PureWindowsPath(name)  # which knows both kinds of slash
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} is no name for a model's file")
    return name


def _packed(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, 1)).decode()


def _unpacked(packed: str) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(packed))
    except zlib.error as error:
        raise ValueError(str(error)) from error
