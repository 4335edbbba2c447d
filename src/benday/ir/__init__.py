"""The pure graph, and the accesses and nodes that it lowers to."""
