"""Local rewrites of the graph: the driver, the face that users' patterns see, and the built-in rules."""
