"""The metrics front end of `serve`: Prometheus metrics and the probes, over HTTP.

Begin with `server.py`, which puts the parts together and has the probes. `http.py` is the server
itself, which the controller shares.

A new metric goes into `states.py` if it can be read from the node's state at each scrape. One that
has to be counted as things happen goes into `events.py`, with a method on `Meter` for the node to
call. A fault that `doctor` finds of a device needs no new metric: `faults.py` runs its checks.
"""

PREFIX = "vfio_dp_"
"""What the name of each of our metrics begins with."""
