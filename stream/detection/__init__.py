"""Anomaly scores, their explanations, and incidents."""
