"""Builds a plan's C, and runs it over the arena and the state."""
