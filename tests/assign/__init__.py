"""Assignments on one simulated node, with the real commands."""
