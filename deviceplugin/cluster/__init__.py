"""The cluster's view of this node. Nothing that a pod needs ever waits for it."""
