"""The `train` command: leader election and the active trainer."""
