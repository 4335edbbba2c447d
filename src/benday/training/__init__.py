"""Turns a forward graph into a training step: losses, gradients and optimizers."""
