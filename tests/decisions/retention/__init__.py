"""The pure decisions of retention, called directly."""
