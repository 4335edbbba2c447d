"""Local rewrites of the graph: the driver and the built-in rules."""
