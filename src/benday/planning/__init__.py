"""Decides in which kernel, in what order and where each value of a pure graph is computed."""
