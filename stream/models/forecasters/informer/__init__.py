"""The Informer network, for long contexts."""
