"""One function per ONNX op, a file per family. Each gives the op's meaning, at every opset, in our own ops."""

from benday.onnx_io.converters import arithmetic, control, indexing, layers, recurrent, shapes, spatial

__all__ = ["arithmetic", "control", "indexing", "layers", "recurrent", "shapes", "spatial"]
