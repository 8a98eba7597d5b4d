"""The cluster's view of this node. No pod waits for it, but for a moment at our start."""
