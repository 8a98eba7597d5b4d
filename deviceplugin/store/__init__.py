"""Our own files. No other package opens the state directory."""
