"""The data that passes between stages: columnar batches of readings, rows and forecasts.

Times are epoch milliseconds. Channels are indexed in config order. NaN means missing.
"""
