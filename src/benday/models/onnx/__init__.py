"""Models that are an ONNX graph: what their nodes reveal about them, and the edits that tuning makes to those."""
