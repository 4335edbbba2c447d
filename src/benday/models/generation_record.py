"""What an ONNX file keeps of the checkpoint that it came from, so that it can be built again to generate."""

from benday.formats.onnx.document import Document
from benday.formats.onnx.editing import switch_to_inference
from benday.formats.onnx.records import read_record, trusting, write_record
from benday.formats.pretrained import GENERATION_CONFIG, Pretrained
from benday.models.lora import merge_adapters

KEY, VERSION = "benday.generation", 1
WRITING_KINDS = ("next", "translation")


def _graph_digest(source: Document) -> str:
    """Adapters and marks for training are left out, since building again puts those back."""
    document = source.copy()
    switch_to_inference(document)
    merge_adapters(document, document.arrays.__getitem__)
    return document.wiring_digest + document.attributes_digest


def write_origin(document: Document) -> None:
    if (source := document.pretrained) and source.kind in WRITING_KINDS:
        settings = source.files.get(GENERATION_CONFIG, b"").decode(errors="replace") or None
        record = {"kind": source.kind, "config": source.config, "settings": settings, "graph": _graph_digest(document)}
        write_record(document, KEY, VERSION, record)


def origin_of(document: Document) -> Pretrained | None:
    """Its config and generation settings, whether it is a checkpoint or a file of one."""
    if document.pretrained or not (record := read_record(document, KEY, VERSION)):
        return document.pretrained
    with trusting(KEY):
        files = {GENERATION_CONFIG: record["settings"].encode()} if record["settings"] else {}
        return Pretrained(KEY, None, dict(record["config"]), files, kind=str(record["kind"]))


def is_as_built(document: Document) -> bool:
    """Whether it still computes what its origin's config says. Metadata outlives an edit of the graph."""
    return bool(document.pretrained) or read_record(document, KEY, VERSION, {}).get("graph") == _graph_digest(document)
