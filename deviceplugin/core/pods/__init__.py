"""Values that describe pods and processes: owners, claims, cgroups and kubelet's assignments.

They decide nothing. `handoff/` and `retention/` judge them.
"""
