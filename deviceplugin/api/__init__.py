"""Kubelet's wire formats, and nothing of what we say in them.

scripts/stubs writes the *_pb2 modules from protos/, so do not edit those. `rpc.py` serves and calls
their services.
"""
