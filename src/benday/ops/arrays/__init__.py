"""Ops on any tensor: elementwise functions, products, reductions, views and indexing."""
