"""Drift detection on input and forecast error statistics."""
