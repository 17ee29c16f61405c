"""The `run` command: the worker loop and its process."""
