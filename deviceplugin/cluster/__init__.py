"""The node's side of the cluster's view, which `serve --cluster` runs. Begin with `frontend`.

Out go the node's report, and the Events of `events` and `erases`. In come the Node's labels,
people's `requests` (which `applying` and `cards` carry out), and the questions that `previews`,
`suggesting` and `recalling` answer. The VFIONode's own format is in `fleet/`, which the readers
share.

No pod waits for any of this, but for a moment at the plugin's start.
"""
