"""Incident state machines and alert summaries."""
