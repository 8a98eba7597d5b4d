"""Changes the host. The only writer of sysfs, and never imported by `serve`."""
