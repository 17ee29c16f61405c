"""The event-time grid, which aggregates readings into rows, and the ring buffer of recent rows."""
