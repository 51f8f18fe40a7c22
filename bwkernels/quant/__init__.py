"""Formats of 8 bits and fewer, in plain PyTorch."""
