"""The ensemble forecast, its prediction intervals, and alerts on forecast limits."""
