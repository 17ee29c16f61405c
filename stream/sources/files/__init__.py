"""Reads files and data frames into tables of readings."""
