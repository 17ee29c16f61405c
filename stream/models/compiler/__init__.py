"""Ahead-of-time compilation and CUDA graphs of the networks."""
