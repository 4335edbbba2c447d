"""A stand-in for a card: the kernels' own text runs on the host, under doubles of the driver and of cuBLASLt."""
