"""What runs a model for the public classes: entry points, the compile cache, state and training checkpoints."""
