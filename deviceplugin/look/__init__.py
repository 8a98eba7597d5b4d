"""One look at a node: its devices, its pods and our state files, read and put together.

A command takes such a look for itself, so it needs no running `serve`. `serve` keeps the same
facts current with the loops in `node/`, and builds its state from them with the same code.

- `settings` has the options, and finds the configuration.
- `observations` is the one place where the node's state is built.
- `facts` is what the commands call. It adds the details that only reports and changes need.
- `servedfacts` gives the same from what `serve` knows, for its report and its metrics.
- `retention` opens and edits the records of retention, and `orders` is `retain` and `release`.
"""
