"""What Python callers hold, and the passes and calls behind it."""
