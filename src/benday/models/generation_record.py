"""What an ONNX file keeps of the checkpoint that it came from, so that it can be built again to generate."""

from benday.formats.onnx.editing import switch_to_inference
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.records import HasMetadata, read_record, trusting, write_record
from benday.formats.pretrained import GENERATION_CONFIG, HeadKind, Pretrained
from benday.models.onnx.lora import merge_adapters

KEY, VERSION = "benday.generation", 1
#: The heads that generate, each with the word that the record has for it.
STORED_KINDS: dict[HeadKind, str] = {"causal-lm": "next", "seq2seq-lm": "translation"}


def _graph_digest(source: OnnxGraph) -> str:
    """Adapters and marks for training are left out, since building again puts those back."""
    onnx_graph = source.copy()
    switch_to_inference(onnx_graph)
    merge_adapters(onnx_graph, onnx_graph.arrays.__getitem__)
    return onnx_graph.wiring_digest + onnx_graph.attributes_digest


def write_origin(onnx_graph: OnnxGraph, source: Pretrained) -> None:
    if source.kind in STORED_KINDS:
        settings = source.files.get(GENERATION_CONFIG, b"").decode(errors="replace") or None
        record = {"kind": STORED_KINDS[source.kind], "config": source.config, "settings": settings}
        write_record(onnx_graph, KEY, VERSION, record | {"graph": _graph_digest(onnx_graph)})


def read_origin(model: HasMetadata) -> Pretrained | None:
    """Return the config and the generation settings of the pretrained model that an ONNX file was written from."""
    if not (record := read_record(model, KEY, VERSION)):
        return None
    with trusting(KEY):
        files = {GENERATION_CONFIG: record["settings"].encode()} if record["settings"] else {}
        kind = {stored: kind for kind, stored in STORED_KINDS.items()}[record["kind"]]
        return Pretrained(KEY, None, dict(record["config"]), files, kind=kind)


def is_as_written(onnx_graph: OnnxGraph) -> bool:
    """Return whether it still computes what its origin's config says. Metadata outlives an edit of the graph."""
    return bool(read_record(onnx_graph, KEY, VERSION, {}).get("graph") == _graph_digest(onnx_graph))
