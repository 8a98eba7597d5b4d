"""A copy of what we read of a host, on which the commands answer anywhere."""
