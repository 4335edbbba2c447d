"""Keeps large data on disk: scratch files while it is read, and its tokens from one run to the next."""
