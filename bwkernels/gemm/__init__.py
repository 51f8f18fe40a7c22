"""The GEMM: its host code, the parts that both kernels share, and one kernel an architecture."""
