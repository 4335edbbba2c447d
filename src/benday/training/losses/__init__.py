"""The language of losses, and the built-in losses that are written in it."""
