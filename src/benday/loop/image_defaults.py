"""The default learning rate and length of a job on images, which depend on the kind of model.

`benchmarks/defaults.py` has the sweep that they come from.
"""

from benday.formats.onnx.document import Document
from benday.formats.onnx.nodes import FileNode
from benday.formats.onnx.training_marks import KEY as TRAINING_MARK
from benday.tasks.task import Defaults

#: Normalizing each batch undoes any drift in the scale of the weights, so such a network stands large steps.
WITH_BATCH_NORM = Defaults(16, 2e-3, 300, 10)
CONVOLUTIONAL = Defaults(16, 1e-4, 300, 10)
TRANSFORMER = Defaults(16, 2e-5, 300, 10)


def image_defaults(document: Document, batch_norm: str) -> Defaults:
    """`batch_norm` is the trainer's argument."""
    nodes = list(document.all_nodes)
    if _has_attention(nodes):
        return TRANSFORMER
    norms = [node for node in nodes if node.op_type == "BatchNormalization"]
    if batch_norm == "file":
        norms = [node for node in norms if _uses_batch_statistics(node)]
    return WITH_BATCH_NORM if norms and batch_norm != "frozen" else CONVOLUTIONAL


def _has_attention(nodes: list[FileNode]) -> bool:
    """Attention is one op, or a softmax that a product follows. A classifier's closing softmax has none."""
    after_softmax: set[str] = set()
    for node in nodes:
        follows_softmax = not after_softmax.isdisjoint(node.inputs)
        if node.op_type.endswith("Attention") or (follows_softmax and node.op_type in ("MatMul", "Einsum")):
            return True
        if follows_softmax or node.op_type == "Softmax":
            after_softmax.update(node.outputs)
    return False


def _uses_batch_statistics(node: FileNode) -> bool:
    return bool(node.attribute("training_mode") or len(node.outputs) > 1 or TRAINING_MARK in node.metadata)
