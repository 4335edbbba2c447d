"""The ops that only a training step has: optimizer updates, collectives and transfers."""
