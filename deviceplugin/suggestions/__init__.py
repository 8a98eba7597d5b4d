"""The entries that `init` suggests: one for each thing that a node could pass to a VM.

A node works out its own suggestions, since only it can tell what its host needs. `init` on the node
does that itself, and `kubectl vfio init` asks each node's `serve`.

- `entries` has what a node answers.
- `choosing` decides which devices are suggested, and writes their resources. Begin there.
- `naming` sorts devices into categories, and makes names that people know.
- `boards` has what concerns a board with NVSwitches.
- `merging` lets nodes with the same hardware share entries.

`importers/configfile.py` turns the result into the file's text.
"""
