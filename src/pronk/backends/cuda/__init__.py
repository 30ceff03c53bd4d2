"""NVIDIA GPUs, with kernels in Triton. torch supplies memory, streams and graph capture."""
