"""Process-wide settings: logging, signals, memory and thread limits."""
