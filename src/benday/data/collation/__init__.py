"""Datasets, and how their rows are drawn and joined into batches."""
