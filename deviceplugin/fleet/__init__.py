"""The nodes' reports, and what `kubectl vfio` makes of them."""
