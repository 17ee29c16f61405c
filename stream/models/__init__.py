"""Forecasters (networks and non-neural members), their compiler, and model files."""
