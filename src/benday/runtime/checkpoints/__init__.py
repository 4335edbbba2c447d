"""Training checkpoints, and how they recognize their model."""
