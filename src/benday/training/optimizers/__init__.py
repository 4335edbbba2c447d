"""The optimizers, their parameter groups and state, and the update that they make."""
