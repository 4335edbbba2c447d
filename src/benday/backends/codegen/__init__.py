"""The loop IR that kernels are written in, and its printer."""
