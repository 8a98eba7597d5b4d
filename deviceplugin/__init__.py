"""Hands VFIO devices to Kubernetes pods, one owner at a time."""

__version__ = "0.4.0"
