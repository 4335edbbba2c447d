"""Scoring a model on the validation set, and telling which step is better."""
