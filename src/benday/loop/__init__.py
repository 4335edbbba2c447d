"""The training loop behind `finetune` and `benday train`."""
