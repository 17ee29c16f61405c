"""The `backtest` command: the runner, its metrics and its output files."""
