"""The front end of `serve` for Dynamic Resource Allocation (DRA).

It translates between Kubernetes and the `Node`, which makes the decisions. Begin with `frontend`,
which serves kubelet's calls and starts the other parts.

- `slices` publishes the healthy devices for the scheduler, in the terms of `describe`.
- `claims` answers Prepare and Unprepare. `claimfiles` writes what a claim's containers get.
- `health` streams each device's health to kubelet.
- `classes` checks the DeviceClasses that stand in for extended resources.

Two parts of the `Node` come up often. The *ledger* (`node/ledger`) records which pod owns which
device. The *gate* (`node/handoff/gate`) holds a starting pod back until it owns its devices.
"""
