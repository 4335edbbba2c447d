"""Files as others write them: ONNX and the hub."""
