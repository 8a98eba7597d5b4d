"""The reconcile loop and the hand-off guard: the only mutable state."""
