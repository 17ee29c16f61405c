"""The ways in which a channel can be anomalous, one per module. `registry.py` lists them."""
