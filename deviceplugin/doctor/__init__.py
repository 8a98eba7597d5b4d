"""Explains one node: each device's state, what is wrong, and what mends it.

Everything here is a function of one look at the node (`HostFacts`), and does no I/O of its own. So
it works on a snapshot too, and `serve --cluster` publishes the same findings that `doctor` prints.
Begin with `diagnosis.examine`, which runs all the checks.

Where a new finding goes depends on what it is about:

- The node as a whole, such as the kernel, kubelet or the runtime: `hostchecks.py`.
- One device: `devicechecks.py`.
- Whose data is on a drive, or an erase: `retentionchecks.py`.
- One tenant's drive in another's way: `tenantchecks.py`.
- The configuration, compared with the host: `declaration.py`.
- KubeVirt's settings: `kubevirt/checks.py`. Several nodes at once: `fleet/checks.py`.

In the first three, write a function that yields a `Finding` for each thing that is wrong, and add
it to the module's `CHECKS`. In the next two, call it from `examine` or `selector_findings`. Then
give it a test in `tests/test_doctor.py`. `findings.py` says how to word it and which severity to
choose.

Whatever keeps a device from pods is no new finding, but a `Reason` that `core/` decides on.
`doctor` quotes every device's reason by itself.

The other modules serve `list` and `status` too. `remedies.py` tries a remedy against the host
before it is advised, and `describe.py` has the JSON form of devices, records and history.
"""
