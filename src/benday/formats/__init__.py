"""Files as others write them: ONNX, safetensors, checkpoints' folders and the hub."""
