"""Explains one node: each device's state, what is wrong, and what mends it."""
