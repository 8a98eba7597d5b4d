"""What a change of the host would do, and what stands in its way. Nothing here does I/O."""
