"""The pure decisions, called directly: values in, values out."""
