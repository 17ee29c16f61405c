"""The contents of the internal topics."""
