"""The commands that read back what happened: `incidents`, `device list` and `export`."""
