"""Typed settings, one module for each section. Unknown keys are rejected."""

from stream.config.loader import load_config
from stream.config.root import Config

__all__ = ["Config", "load_config"]
