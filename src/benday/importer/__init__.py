"""Turns the nodes of an ONNX model into ops of the graph."""
