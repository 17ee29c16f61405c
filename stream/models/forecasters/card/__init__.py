"""CARD: its attention blocks, its two pairs of embedding and head, and its pretrained weights."""
