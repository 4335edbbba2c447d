"""The back end for NVIDIA's GPUs. Its kernels are CUDA C++ for NVRTC, and a whole step runs as one CUDA graph."""
