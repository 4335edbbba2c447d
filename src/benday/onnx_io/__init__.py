"""Everything that knows ONNX: loading, repair, import into the graph, building and export."""
