"""Hands VFIO devices to Kubernetes pods, one owner at a time."""

from deviceplugin import moved

moved.keep_old_modules()

__version__ = "0.2.0"
