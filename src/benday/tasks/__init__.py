"""Whole jobs: from a model and the files that a user has, to a tuned model and its predictions."""
