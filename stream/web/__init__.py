"""The HTTP server, the live page and the assets that it shares with the backtest report."""
