"""NVIDIA's cards. Its kernels are CUDA C++ for NVRTC, and a whole step runs as one graph."""
