"""What runs only in `serve`: the loops that follow the node, and the answers to kubelet.

Begin with `node`, which wires the parts together and is all that a front end sees.

- `hardware`, `handoff/` and `retention/` each keep some facts current. `events` wakes them.
- `reconciler` makes a new `NodeState` whenever one of them has news. ListAndWatch shows that.
- `advice` has the latest facts for GetPreferredAllocation, and `granting` answers Allocate.
- `handoff/gate` answers PreStartContainer, and DRA's Prepare.
- `ledger` has who owns what, in memory and on disk.
- `reports/` writes down what happens, for people and for the commands.
"""
