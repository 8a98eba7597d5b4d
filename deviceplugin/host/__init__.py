"""Reads the machine, and keeps our own files on it. No policy."""
