"""Compile, cache, load: one path from a kernel to something that can be called."""
