"""Running a module's `forward` on tensors without values, and turning what it did into the compiler's graph."""
