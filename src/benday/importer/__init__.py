"""Turns a document's ONNX nodes into ops of the graph."""
