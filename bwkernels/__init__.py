"""Matrix multiplication for NVIDIA Blackwell and Hopper, in the CuTe DSL."""
