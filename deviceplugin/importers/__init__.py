"""`init`: a configuration from a host's devices, or from another plugin's."""
