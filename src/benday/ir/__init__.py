"""The pure graph: what is computed, with no word on kernels, order or storage."""
