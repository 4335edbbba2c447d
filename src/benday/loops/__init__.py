"""Accesses to memory, the nodes that ops lower to, and the loop IR that kernels are written in."""
