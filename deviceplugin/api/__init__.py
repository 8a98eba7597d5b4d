"""Kubelet's wire formats. scripts/stubs writes the *_pb2 modules from protos/."""
