"""Reads the machine that we run on. It reports facts, and decides nothing.

- `devices/` reads the hardware, through sysfs.
- `pods/` reads what kubelet, the cgroups and /proc show of pods and processes.
- `io/` is how both get at a file without hanging, and without taking a failure for an absence.
- `machine` has all that differs between a real host and a simulated one.
- `rights` checks that this process may see what the hand-off guard needs.

Begin with `devices/inventory.py`, which reads all of the hardware into one value.
"""
