"""Pretraining of CARD on simulated sensor series. `python -m stream.pretraining` runs it."""
