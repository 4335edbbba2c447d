"""From a checkpoint of transformers, timm or PEFT to a model, and back."""
