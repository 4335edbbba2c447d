"""Files as others write them: ONNX, safetensors, pretrained models' folders and the hub."""
