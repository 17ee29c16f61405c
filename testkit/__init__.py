"""Servers, data builders and reference implementations that tests and benchmarks share."""
