"""Sources of readings: message formats, file formats and the simulator."""
