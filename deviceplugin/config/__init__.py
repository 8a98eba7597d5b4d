"""Reads the configuration, as people write it."""
