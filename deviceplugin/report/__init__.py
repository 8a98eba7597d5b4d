"""Explains the host: `doctor`, KubeVirt's patch, `init` and snapshots."""
