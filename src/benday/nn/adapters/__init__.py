"""Layers that take the place of a model's linear layers and embeddings: LoRA, quantization and trainable tokens."""
