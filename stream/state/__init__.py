"""Per-device state: the store of named arrays, and the changelog from which it is restored."""
