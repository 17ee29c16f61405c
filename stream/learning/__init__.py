"""Fitting, fine-tuning and the promotion of model versions. It does no I/O."""
