"""Frozen values and pure decisions. Nothing here reads the host or the clock.

Each package builds on those before it:

- `devices/`: what a device is, and which one it is.
- `selection/`: the resources that the operator has declared, and which devices they select.
- `assignments/`: which resource a card serves, where several could use it.
- `pods/`: what is known of pods and processes.
- `offers/`: which resource offers which device, and what a container is granted.
- `retention/`: whose data is on a drive, and who may therefore have it.
- `handoff/`: who holds a device, and the rule by which the gate lets a pod start.
- `state/`: all of that put together, as one view of the node.

`names`, `holds` and `reasons` have the words that they all share.
"""
