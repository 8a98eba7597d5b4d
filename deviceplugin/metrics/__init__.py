"""The metrics front end: Prometheus metrics and the probes, over HTTP."""

PREFIX = "vfio_dp_"
