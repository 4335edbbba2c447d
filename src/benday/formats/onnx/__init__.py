"""ONNX files: reading, editing and writing. Outside `importer/`, only these modules see a protobuf message."""
