"""Frozen values and pure decisions. Nothing here reads the host or the clock."""
