"""What the host shows of pods and their processes: kubelet's files, the cgroups and /proc.

Begin with `podscan`, which looks at pods through `cgroups` and `kubelet`. `processes` finds the
processes that have a device open, through `procfs`.

The files that we write for the container runtime (`cdi`) and for Multus (`devinfo`) belong here
too.
"""
