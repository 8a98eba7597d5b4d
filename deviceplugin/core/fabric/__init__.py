"""NVLink on a board whose NVSwitches several VMs share.

NVIDIA's Fabric Manager links a set of GPUs, called a *partition*, when it is told to activate it.
A partition that is left active would link the GPUs of two later tenants. So we activate a pod's
partition just before the pod starts, and deactivate it once the pod is really gone.

- `board` has Fabric Manager's list of partitions, and what that means in terms of our GPUs.
- `changes` is the one decision: which partitions to deactivate and to activate.
- `fabricreasons` words each "no".

`core/state/nvlink.py` puts the board into the node's state. `node/handoff/fabrickeeper.py` carries
the changes out, through `host/fabric/`.
"""
