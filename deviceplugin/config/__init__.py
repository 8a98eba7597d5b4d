"""Reads what people write: our configuration, and that of the tools we replace."""
