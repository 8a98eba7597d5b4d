"""Snapshots: copies of what we read of a host, on which the commands can answer anywhere.

Begin with `archive`, which has the format.

- `capture` makes the two parts of a snapshot from a host. `copier` copies sysfs for it.
- `source` gives a command its facts, from either a host or a snapshot.
"""
