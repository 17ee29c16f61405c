"""CARD's reconstruction head: it predicts each channel from the other channels of the same row."""
