"""Encodes pipeline results as the JSON messages of the output topics."""

from stream.outputs.encoder import OutputEncoder

__all__ = ["OutputEncoder"]
