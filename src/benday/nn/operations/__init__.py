"""The operations that a traced `forward` is made of. Each has a shape rule, a form in the IR and one in ONNX."""
