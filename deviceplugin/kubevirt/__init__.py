"""What KubeVirt must be told of our resources, and whether it has been."""
